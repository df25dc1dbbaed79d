import importlib
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from absl import flags

from spec_jax.cli import gin_flags
from spec_jax.cli.path import SHIPPED
from spec_jax.t5x.includes import INCLUDES
from tests.speech.conftest import write_media

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


@pytest.mark.parametrize(
    "page, printed",
    [
        ("README.md", "Guten Morgen"),
        ("docs/usage.md", "Guten Morgen"),
        ("docs/batching.md", "Guten Morgen"),
        ("docs/beams.md", "Guten Morgen"),
        ("docs/migrating.md", "Guten Morgen"),
        ("docs/tasks.md", "Guten Morgen!"),
        ("docs/translation.md", "Guten Morgen, {name}."),
        ("docs/speech.md", "None"),
        ("docs/core.md", ""),
        ("docs/drafts.md", ""),
    ],
)
def test_the_examples_run(page, printed, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_media(tmp_path / "talk.mp3", np.zeros(16000, np.float32), 16000, "mp3")
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert examples
    for example in examples:
        smaller = example.replace("t5-large", "t5-small").replace("whisper-small", "whisper-tiny")
        exec(smaller, {"__name__": __name__})
    assert printed in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_parse_and_the_links_lead_somewhere(page):
    text = page.read_text().replace("\\\n", "")
    for line in re.findall(r"^spec-jax (.+?)(?: <.*)?$", text, re.MULTILINE):
        words, values = shlex.split(line, comments=True), flags.FlagValues()
        importlib.import_module(f"spec_jax.cli.{words[0]}").define_flags(values)
        values(list(map(gin_flags.rewrite, words)))
        files = set(getattr(values, "gin_file", [])) - {"my_t5x_job.gin"}  # That is the reader's.
        assert all((SHIPPED / name).is_file() or name in INCLUDES for name in files)
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / name if name else page
        assert linked.exists()
        if anchor:
            titles = re.findall(r"^#+ (.+)", linked.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
