from pathlib import Path

import nbclient
import nbformat
import pytest

from spec_jax import notebook
from tests.conftest import FLAN_SMALL, PROMPTS, T5_SMALL

FOLDER = Path(__file__).parent.parent / "notebooks"


@pytest.mark.parametrize(
    "name, pictures, text",
    [
        ("quick_start", 0, "same tokens: True"),
        pytest.param("paper", 2, "3/3", marks=pytest.mark.slow),
    ],
)
def test_a_notebook_runs(name, pictures, text, monkeypatch):
    monkeypatch.setenv("SPEC_JAX_MODELS", f"{T5_SMALL},{FLAN_SMALL}")
    book = nbclient.execute(nbformat.read(FOLDER / f"{name}.ipynb", 4), cwd=FOLDER)
    outputs = [output for cell in book.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == pictures
    assert text in str(outputs)


def test_model_text_is_escaped(decoder, monkeypatch):
    monkeypatch.setattr(decoder.tokenizer, "decode", lambda ids: "<b>&" * min(len(ids), 1))
    page = notebook.coloured(decoder, decoder.generate(PROMPTS[0]))
    assert "&lt;b&gt;&amp;" in page
    assert "<b>" not in page


@pytest.mark.parametrize("gigabytes, size", [(33, "xxl"), (16, "xl"), (6, "large"), (2, "base")])
def test_models_follow_the_devices_memory(monkeypatch, gigabytes, size):
    class Device:
        def memory_stats(self):
            return {"bytes_limit": gigabytes * 1e9}

    monkeypatch.setattr(notebook, "on_cpu", lambda: False)
    monkeypatch.setattr("jax.local_devices", lambda: [Device()])
    assert notebook.pick_models()[0].endswith(f"-{size}")
