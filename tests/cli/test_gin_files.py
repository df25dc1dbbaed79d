import dataclasses
import math

import pytest

from spec_jax import InputError
from spec_jax.bench.experiment import Experiment
from spec_jax.checkpoints.formats import locate
from spec_jax.cli.gin_files import read_gin
from spec_jax.cli.path import SHIPPED
from spec_jax.data.sources import Data
from spec_jax.jobs.infer import Run
from spec_jax.models.t5 import T5Config
from spec_jax.text.options import Options
from tests.conftest import FLAN_SMALL, T5_SMALL

NAMES = ("load", "generate", "data", "infer", "bench")
FILES = [
    str(path.relative_to(SHIPPED))
    for root in ("gin", "configs")
    for path in sorted((SHIPPED / root).rglob("*.gin"))
    if path.name != "t5x_plugin.gin"  # T5X reads that one: see test_plugin.py.
]
BASE = """
include 'gin/runs/infer.gin'
"""
LAST = """
CHECKPOINT_PATH = 'target'
INFER_OUTPUT_DIR = 'out'
INPUT_FILE = 'a.txt'
TF_EXAMPLE_FILE_PATHS = 'a.tfrecord'
"""


@pytest.mark.parametrize("name", FILES)
def test_every_shipped_file_builds_its_objects_from_any_folder(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "base.gin").write_text(BASE)
    (tmp_path / "last.gin").write_text(LAST)
    bound = read_gin(NAMES, ["base.gin", name, "last.gin"])
    Options(**bound["generate"]), Data(**bound["data"]), Experiment(**bound["bench"])
    assert Run(**bound["infer"]).output_dir == "out"
    if "architecture" in bound["load"]:
        assert T5Config(**bound["load"]["architecture"]).vocab_size == 32128


def test_the_papers_rows():
    gammas = {}
    for path in (SHIPPED / "configs/paper").glob("*.gin"):
        load, generate = read_gin(["load", "generate"], [str(path)]).values()
        task, size, temperature = path.stem.split("_")
        assert (load["verifier"], load["draft_dtype"]) == ("token", "bfloat16")
        assert "t5_11B" in load["target"]
        assert f"t5_{size}/" in load["draft"]
        assert f"t{generate['temperature']:g}" == temperature
        gammas[task, temperature, size] = load["gamma"]
    assert [
        gammas[task, temperature, size]
        for task in ("ende", "cnndm")
        for temperature in ("t0", "t1")
        for size in ("small", "base", "large")
    ] == [7, 7, 7, 7, 5, 3, 5, 5, 3, 5, 3, 3]


def model(name):
    return T5Config(**read_gin(["load"], [f"gin/models/{name}.gin"])["load"]["architecture"])


@pytest.mark.parametrize("size, name", [("t5_1_0_small", T5_SMALL), ("t5_1_1_small", FLAN_SMALL)])
def test_a_model_file_describes_the_real_checkpoint(size, name):
    assert dataclasses.asdict(model(size)) == dataclasses.asdict(locate(name)().config)


@pytest.mark.parametrize("size, billions", [("1_0_3b", 2.85), ("1_0_11b", 11.3), ("1_1_xxl", 11.1)])
def test_the_large_models_have_their_published_sizes(size, billions):
    count = sum(map(math.prod, model(f"t5_{size}").parameter_shapes().values()))
    assert count / 1e9 == pytest.approx(billions, abs=0.05)


@pytest.mark.parametrize(
    "text, message",
    [
        ("include 'gin/runs/infer.gin'\n\nspec_jax.load.gama = 3", "mine.gin, line 3.*gama"),
        ("from t5x import utils", "no run is configured"),
        ("include 'gin/t5x_plugin.gin'", "line 4: the plug-in is only for T5X itself"),
        ("A = 1\nB = (", "mine.gin, line 2: EOF in"),
        ("include 'mine.gin'", "includes itself"),
        ("include 'absent.gin'", "absent.gin is in none"),
    ],
)
def test_mistakes_in_a_file(tmp_path, text, message):
    (tmp_path / "mine.gin").write_text(text)
    with pytest.raises(InputError, match=message):
        read_gin(["load"], ["mine.gin"], search_paths=[str(tmp_path)])


@pytest.mark.parametrize(
    "binding, message",
    [
        ("CHECKPOINT_PATH=google-t5/t5-small", r'CHECKPOINT_PATH: text needs quotes.*\\"google'),
        ("INPUT_FILE=/data/news.txt", "INPUT_FILE: text needs quotes"),
        ("INPUT_FILE=news", "INPUT_FILE: text needs quotes"),
        ("utils.DatasetConfig.batch_size=4", "here it is spec_jax.infer.batch_size"),
    ],
)
def test_mistakes_in_a_binding(binding, message):
    with pytest.raises(InputError, match=message):
        read_gin(["load"], ["gin/runs/infer.gin"], [binding])
