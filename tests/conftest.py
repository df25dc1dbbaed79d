import collections
import io
import json
import os
import sys
import tarfile
import tracemalloc
from pathlib import Path

import jax
import pytest
import sentencepiece
from jax.experimental.compilation_cache import compilation_cache

import spec_jax

os.environ["NO_GCE_CHECK"] = "true"  # Before TensorFlow is imported, here or in a subprocess.
# No test depends on the machine's speed. At these rates even a tiny model's pass is bound by
# memory, as a large one's is, so its draft is used.
os.environ["SPEC_JAX_RATES"] = json.dumps(
    {"memory": 2e10, "arithmetic": 2e12, "operation": 1e-9, "offload": 2e9}
)

T5_SMALL = "google-t5/t5-small"
FLAN_SMALL = "google/flan-t5-small"
PROMPTS = [
    "translate English to German: The ferry leaves the island at seven every morning.",
    "translate English to French: Please close the window before it starts to rain.",
    "summarize: The bakery on the corner has been sold. Its new owners, two sisters from the "
    "north, will keep the old recipes and open on Sundays as well.",
]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Undoes scripts/test's JAX_DISABLE_MOST_OPTIMIZATIONS for the tests that it would slow."""
    name = "jax_disable_most_optimizations"
    usual = jax.config.read(name)
    jax.config.update(name, usual and not item.get_closest_marker("optimized"))
    try:
        return (yield)
    finally:
        jax.config.update(name, usual)


@pytest.fixture(scope="session")
def _all_compilations():
    events, kinds = [], {
        "/jax/core/compile/jaxpr_to_mlir_module_duration": "traced",
        "/jax/core/compile/backend_compile_duration": "compiled",
        "/spec_jax/program_loaded": "loaded",
    }  # fmt: skip
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: events.extend([kinds[event]] if event in kinds else [])
    )
    return events


@pytest.fixture
def compilations(_all_compilations):
    """A list that gains "traced", "compiled" or "loaded" for each program, in any thread."""
    _all_compilations.clear()
    return _all_compilations


@pytest.fixture
def empty_program_cache(monkeypatch, tmp_path):
    """Hides the programs that other tests left in memory, and that other runs left on disk."""
    from spec_jax.runtime import program_store, programs

    monkeypatch.setattr(programs, "_recent", collections.OrderedDict())
    monkeypatch.setattr(program_store, "_folder", lambda: tmp_path / "programs")


@pytest.fixture
def peak_memory(monkeypatch):
    """Calls a function. Returns its result, and the most new bytes that were held at once."""
    # pathlib interns names. Python now and then rebuilds its table of them, which takes megabytes.
    monkeypatch.setattr(sys, "intern", str)

    def measure(function, *arguments):
        tracemalloc.start()
        try:
            return function(*arguments), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    return measure


@pytest.fixture
def plans(monkeypatch):
    """The plans that sessions have been given, in a list for each step."""
    from spec_jax.runtime import scheduler, session

    made = []

    def schedule(*arguments):
        made.append(scheduler.schedule(*arguments))
        return made[-1]

    monkeypatch.setattr(session, "schedule", schedule)
    return made


@pytest.fixture(autouse=True)
def _without_jaxs_cache():
    """Training turns JAX's compilation cache on for the process, and so for later tests."""
    yield
    if jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", None)
        compilation_cache.reset_cache()


@pytest.fixture(scope="session")
def decoder():
    """A real pair that disagrees often."""
    return spec_jax.load(T5_SMALL, draft=FLAN_SMALL)


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A random T5 v1.1 with the real vocabulary, written by transformers in several shards."""
    import torch
    import transformers

    folder = tmp_path_factory.mktemp("tiny")
    torch.manual_seed(0)
    config = transformers.T5Config(
        d_model=24, d_kv=5, d_ff=40, num_layers=1, num_decoder_layers=2, num_heads=3,
        feed_forward_proj="gated-gelu", tie_word_embeddings=False, decoder_start_token_id=0,
    )  # fmt: skip
    model = transformers.T5ForConditionalGeneration(config)
    model.lm_head.weight = torch.nn.Parameter(torch.randn(32128, 24))
    model.save_pretrained(folder, max_shard_size="1MB")
    transformers.AutoTokenizer.from_pretrained(T5_SMALL).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def t5x_models(tmp_path_factory):
    """Tiny random checkpoints written by T5X (cc342d4), each with its logits and greedy tokens."""
    folder = tmp_path_factory.mktemp("t5x")
    with tarfile.open(Path(__file__).parent / "checkpoints/t5x-checkpoints.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    return folder / "t5x-checkpoints"


@pytest.fixture(scope="session")
def tiny_spiece(tmp_path_factory):
    """A SentencePiece model with the 64 ids of those checkpoints."""
    model, path = io.BytesIO(), tmp_path_factory.mktemp("vocabulary") / "spiece.model"
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROMPTS), model_writer=model, vocab_size=64, model_type="bpe",
        pad_id=0, eos_id=1, unk_id=2, bos_id=-1, minloglevel=2,
    )  # fmt: skip
    path.write_bytes(model.getvalue())
    return path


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
