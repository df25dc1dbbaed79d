"""`spec-jax paper` with its checkpoints and its vocabulary in a mock of Google Cloud Storage."""

import collections
import json

import pytest

from spec_jax.checkpoints.t5x import open_t5x
from tests.checkpoints.mock_gcs import MockStorage

LAYOUTS = {"ende": "v1_1-legacy", "cnndm": "v1_1-orbax", "small": "v1_0-orbax"}
COMMAND = [
    "paper", "--output_dir=out", "--target=gs://models/{task}",
    "--draft=gs://models/{size}/checkpoint_0", "--tokenizer=gs://vocabularies/t5/spiece.model",
    "--ende_input=ende.txt", "--repeats=1", "--gin.spec_jax.generate.max_new_tokens=8",
    "--gin.spec_jax.bench.xla_baseline=False",
]  # fmt: skip
FINGERPRINTS = """
import json, pathlib
from spec_jax.checkpoints.t5x import open_t5x
names = "ende", "cnndm/checkpoint_0", "small"
found = [open_t5x(f"gs://models/{name}").fingerprint() for name in names]
pathlib.Path("fingerprints.json").write_text(json.dumps(found))
"""
EMBEDDING = "checkpoint_0/target.token_embedder.embedding"


@pytest.fixture
def storage(tmp_path, t5x_models, tiny_spiece):
    (tmp_path / "ende.txt").write_text("translate English to German: The ferry leaves.")
    (tmp_path / "cnndm.txt").write_text("summarize: The bakery is sold.\nsummarize: It is open.")
    with MockStorage(tmp_path) as storage:
        for name, layout in LAYOUTS.items():
            storage.upload(t5x_models / layout, f"models/{name}")
        storage.upload(tiny_spiece, "vocabularies/t5/spiece.model")
        yield storage


def test_rows_are_measured_from_both_layouts(storage, t5x_models, tmp_path):
    # A step that is still being written, which must be passed over.
    storage.buckets["models"]["cnndm/checkpoint_1/state/_METADATA"] = b"{"
    command = [*COMMAND, "--rows=ende_small_t0,cnndm_small_t0", "--cnndm_input=cnndm.txt"]
    (status, said), again = storage.commands([command, command], before=FINGERPRINTS)
    assert status == 0, said
    # Each checkpoint was opened a few times, and no index was fetched again for each tensor.
    assert max(collections.Counter(storage.reads).values()) < 20
    assert "model   gs://models/ende: 0 M parameters, up to" in said
    assert again == (0, "rows    0 to measure, 2 kept\nSaved as out/table.md\n")
    assert not [name for name in storage.reads if "param_states" in name]  # The optimizer's.

    table = (tmp_path / "out/table.md").read_text(encoding="utf-8")
    for task, prompts in ("ende", 1), ("cnndm", 2):
        assert f"gs://models/{task} (auto)" in table
        report = json.loads((tmp_path / f"out/{task}_small_t0.json").read_text())
        [row] = report["speculative"]
        assert row["draft"] == "gs://models/small/checkpoint_0"
        assert row["identical"] == report["prompts"] == prompts

    on_disk = [open_t5x(t5x_models / layout).fingerprint() for layout in LAYOUTS.values()]
    assert json.loads((tmp_path / "fingerprints.json").read_text()) == on_disk


def test_each_failure_ends_with_its_path_and_its_remedy(storage, t5x_models, tmp_path):
    def without(name, layout, part):
        storage.upload(t5x_models / layout, f"models/{name}")
        objects = storage.buckets["models"]
        for each in [each for each in objects if each.startswith(f"{name}/{part}")]:
            del objects[each]
        return f"--target=gs://models/{name}"

    storage.refusals = {"private/": 403, "signed/": 401, f"models/secret/{EMBEDDING}/0": 403}
    storage.upload(t5x_models / "v1_1-legacy", "models/secret")
    cases = [
        ("--target=gs://absent/model", "gs://absent/model", "no T5X checkpoint"),
        ("--draft=gs://models/absent", "gs://models/absent", "no T5X checkpoint"),
        ("--tokenizer=gs://vocabularies/absent.model", "gs://vocabularies/absent.model", "missing"),
        (without("a", "v1_1-legacy", f"{EMBEDDING}/.zarray"), f"a/{EMBEDDING}", "copy the"),
        (without("b", "v1_1-legacy", f"{EMBEDDING}/0"), f"b/{EMBEDDING}", "copy the"),
        (without("c", "v1_1-orbax", "checkpoint_0/state/d/"), "c/checkpoint_0/state", "copy the"),
        ("--target=gs://private/model", "gs://private/model", "credentials"),
        ("--draft=gs://signed/model", "gs://signed/model", "credentials"),
        ("--tokenizer=gs://private/spiece.model", "gs://private/spiece.model", "credentials"),
        ("--target=gs://models/secret", f"secret/{EMBEDDING}", "credentials"),
        ("--output_dir=gs://models/out", "gs://models/out", "on this machine"),
    ]
    outcomes = storage.commands([[*COMMAND, "--rows=ende_small_t0", each[0]] for each in cases])
    for (_, path, remedy), (status, said) in zip(cases, outcomes, strict=True):
        last = said.splitlines()[-1]
        assert status == 2 and "Traceback" not in said
        assert path in last and remedy in last and len(last) < 400
    assert not list(tmp_path.glob("out/*.json"))
