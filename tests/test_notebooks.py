import json
import os
import subprocess
import venv
from pathlib import Path

import nbclient
import nbformat
import pytest
import sacrebleu

from spec_jax import notebook
from tests.conftest import FLAN_SMALL, PROMPTS, T5_SMALL

FOLDER = Path(__file__).parent.parent / "notebooks"
WHEEL = "spec_jax-0.1.0-py3-none-any.whl"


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
    assert "Installing" not in str(outputs)
    if name == "paper":
        figures, *_, settings = (tmp_path / "table2/table.md").read_text("utf-8").splitlines()[2:]
        assert figures.startswith("| ende_small_t0 | 7 |")
        assert all(word in settings for word in (T5_SMALL, FLAN_SMALL, "wmt14_ende.txt | 2 "))


def first_cell(name):
    return nbformat.read(FOLDER / f"{name}.ipynb", 4).cells[1].source


def test_the_notebooks_install_alike():
    assert first_cell("paper") == first_cell("quick_start")


@pytest.fixture
def run_first_cell(tmp_path):
    """In a Python with a JAX version and no spec_jax, whose pip only records its arguments."""
    venv.create(tmp_path / "python", symlinks=True)
    (packages,) = tmp_path.glob("python/lib/*/site-packages")
    (packages / "pip.py").write_text(
        "import json, sys\njson.dump(sys.argv, open(sys.prefix + '/asked', 'w'))\n"
        "sys.exit('no such host' if 'git+https://absent.invalid' in sys.argv else 0)"
    )
    (packages / "matplotlib.py").touch()
    (packages / "jax-0.8.0.dist-info").mkdir()
    (packages / "jax-0.8.0.dist-info/METADATA").write_text("Name: jax\nVersion: 0.8.0\n")
    for name in (
        "beside/spec_jax/setup.py",
        "beside/spec_jax/spec_jax/__init__.py",
        "beside/spec_jax/spec_jax/notebook.py",
        "beside/spec_jax/notebooks/paper.ipynb",
        f"uploaded/{WHEEL}",
        "empty/notes.txt",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()

    def run(folder, source="", then=""):
        code = first_cell("paper").replace('SOURCE = ""', f"SOURCE = {source!r}")
        return subprocess.run(
            [tmp_path / "python/bin/python", "-c", f"{code}\n{then}"],
            cwd=tmp_path / folder,
            env={key: value for key, value in os.environ.items() if key != "PYTHONPATH"},
            capture_output=True,
            text=True,
        )

    return run


@pytest.mark.parametrize(
    "folder, source, installed",
    [
        ("beside", "", "{}/beside/spec_jax"),
        ("beside", "spec_jax", "{}/beside/spec_jax"),
        ("beside/spec_jax", "", "{}/beside/spec_jax"),
        ("beside/spec_jax/notebooks", "", "{}/beside/spec_jax"),
        ("uploaded", "", f"{{}}/uploaded/{WHEEL}"),
        ("empty", "https://host.invalid/spec_jax", "git+https://host.invalid/spec_jax"),
        ("empty", f"https://host.invalid/{WHEEL}", f"https://host.invalid/{WHEEL}"),
    ],
)
def test_the_first_cell_finds_what_to_install(run_first_cell, folder, source, installed, tmp_path):
    assert run_first_cell(folder, source).returncode == 0
    asked = json.loads((tmp_path / "python/asked").read_text())
    assert asked[-3:] == [installed.format(tmp_path), "jax==0.8.0", "matplotlib"]


@pytest.mark.parametrize(
    "source, message",
    [
        ("", "Set SOURCE in this cell"),
        ("spec_jax", "Set SOURCE to a clone"),
        ("https://absent.invalid", "pip could not install git+https://absent.invalid: no such"),
    ],
)
def test_the_first_cell_says_what_is_wrong(run_first_cell, source, message):
    done = run_first_cell("empty", source)
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert line.startswith(message)


def test_a_clone_called_spec_jax_does_not_hide_the_package(run_first_cell):
    then = "import importlib.util\nprint(importlib.util.find_spec('spec_jax'))"
    assert run_first_cell("beside", then=then).stdout.splitlines()[-1] == "None"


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
