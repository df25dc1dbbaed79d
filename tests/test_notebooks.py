import types
from pathlib import Path

import nbclient
import nbformat
import pytest
import sacrebleu

from spec_jax import notebook
from tests.conftest import FLAN_SMALL, PROMPTS, T5_SMALL

FOLDER = Path(__file__).parent.parent / "notebooks"


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, pictures, text",
    [
        ("quick_start", 0, "same tokens: True"),
        pytest.param("paper", 2, "3/3", marks=pytest.mark.exhaustive),
    ],
)
def test_a_notebook_runs(name, pictures, text, monkeypatch, tmp_path):
    (tmp_path / "wmt14/full").mkdir(parents=True)
    for field in sacrebleu.DATASETS["wmt14/full"].fieldnames("en-de"):  # So it fetches nothing.
        (tmp_path / f"wmt14/full/wmt14_full.en-de.{field}").write_text("It is late.\nWe wait.\n")
    monkeypatch.setenv("SACREBLEU", str(tmp_path))
    monkeypatch.setenv("SPEC_JAX_MODELS", f"{T5_SMALL},{FLAN_SMALL}")
    book = nbformat.read(FOLDER / f"{name}.ipynb", 4)
    for cell in book.cells:  # Less of the same work.
        cell.source = cell.source.replace('[1, 3, 7, "auto"], repeats=2', "[7], repeats=1")
        cell.source = cell.source.replace("* 256", "* 4")
    book = nbclient.execute(book, cwd=tmp_path)
    outputs = [output for cell in book.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == pictures
    assert text in str(outputs)
    if name == "paper":
        figures, *_, settings = (tmp_path / "table2/table.md").read_text("utf-8").splitlines()[2:]
        assert figures.startswith("| ende_small_t0 | 7 |")
        assert all(word in settings for word in (T5_SMALL, FLAN_SMALL, "wmt14_ende.txt | 2 "))


def first_cell(name):
    return nbformat.read(FOLDER / f"{name}.ipynb", 4).cells[1].source


def test_the_notebooks_install_alike():
    assert first_cell("paper") == first_cell("quick_start")


@pytest.mark.parametrize("has_spec_jax", [False, True])
def test_the_first_cell_installs_once_and_keeps_jax(has_spec_jax, monkeypatch):
    names, asked = ["jax", "matplotlib", *["spec_jax"] * has_spec_jax], []
    packages = [types.SimpleNamespace(name=name, version="0.8.0") for name in names]
    monkeypatch.setattr("importlib.metadata.distributions", lambda: packages)
    monkeypatch.setattr("subprocess.check_call", lambda command: asked.extend(command[3:]))
    exec(first_cell("paper"), {})
    assert asked == ([] if has_spec_jax else ["install", "..", "matplotlib", "jax==0.8.0"])


@pytest.mark.parametrize("name", ["quick_start", "paper"])
def test_it_is_saved_with_outputs_that_name_their_machine(name):
    book = nbformat.read(FOLDER / f"{name}.ipynb", 4)
    outputs = [output for cell in book.cells for output in cell.get("outputs", [])]
    assert "threads, Python 3." in str(outputs) and "error" not in {o.output_type for o in outputs}
    assert "site-packages" not in str(outputs)  # A warning would name a path on that machine.


def test_a_whole_answer_is_coloured_with_its_text_escaped(decoder):
    page = notebook.coloured(decoder, decoder.generate(PROMPTS[0]))
    assert "&lt;/s&gt;" in page and "</s>" not in page and "Insel" in page


@pytest.mark.parametrize(
    "gigabytes, card, size",
    [(33, "8.0", "3b"), (16, "", "3b"), (12, "7.5", "large"), (6, "", "large"), (2, "", "base")],
)
def test_models_follow_the_devices_memory(monkeypatch, gigabytes, card, size):
    class Device:
        compute_capability = card

        def memory_stats(self):
            return {"bytes_limit": gigabytes * 1e9}

    monkeypatch.setattr("spec_jax.bench.pairs.on_cpu", lambda: False)
    monkeypatch.setattr("jax.local_devices", lambda: [Device()])
    assert notebook.pick_models()[0].endswith(f"-{size}")
