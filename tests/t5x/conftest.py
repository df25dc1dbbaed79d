import pytest

import spec_jax
from tests.conftest import PROMPTS

WORDS = " ".join(PROMPTS).split()
LINES = [{"inputs": f"{a} {b}", "targets": a} for a, b in zip(WORDS[:9], WORDS[9:], strict=False)]


@pytest.fixture(scope="session")
def tiny(t5x_models, tiny_spiece):
    target, draft = t5x_models / "v1_1-legacy", t5x_models / "v1_0-orbax"
    return spec_jax.load(target, draft, tokenizer=tiny_spiece)


@pytest.fixture(scope="session")
def task_module(tmp_path_factory, tiny_spiece):
    """The name of a module that registers the tasks `first` and `second` and the mixture `both`."""
    folder = tmp_path_factory.mktemp("tasks")
    for name, lines in [("first", LINES[:5]), ("second", LINES[5:])]:
        rows = [f"{line['inputs']}\t{line['targets']}\n" for line in lines]
        (folder / f"{name}.tsv").write_text("".join(rows))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TEST_TASK_FOLDER", str(folder))
        patch.setenv("TEST_TASK_VOCABULARY", str(tiny_spiece))
        yield "tests.t5x.local_tasks"
