"""`spec-jax infer` on T5X's own commands, held to the files that T5X wrote for them."""

import importlib.util
import json
import math
import sys
from pathlib import Path

import pytest

from spec_jax.cli.gin_files import read_gin
from spec_jax.cli.main import main
from spec_jax.t5x import includes
from tests.t5x.record_commands import COMMANDS, FOLDER, add_byte_model, arguments, files_in

T5X = importlib.util.find_spec("t5x")


@pytest.fixture
def run(t5x_models, tmp_path, monkeypatch):
    """Runs one of the commands with a draft and further flags, and returns its exit status."""
    monkeypatch.chdir(FOLDER)
    monkeypatch.syspath_prepend(FOLDER)
    add_byte_model(t5x_models)

    def run(name, *flags):
        draft = "lookup" if name == "bytes" else t5x_models / "v1_0-orbax"
        command = arguments(name, t5x_models, tmp_path / "out")
        return main(["infer", *command, f"--gin.DRAFT_CHECKPOINT_PATH='{draft}'", *flags])

    return run


def approximately(value, tolerance):
    if isinstance(value, dict):
        return {key: approximately(each, tolerance) for key, each in value.items()}
    if isinstance(value, list):
        return [approximately(each, tolerance) for each in value]
    return pytest.approx(value, abs=tolerance) if isinstance(value, float) else value


def written_by_t5x(name):
    return json.loads((FOLDER / f"written_by_t5x/{name}.json").read_text("utf-8"))


@pytest.mark.parametrize("name", [name for name in COMMANDS if name not in ("stock", "sampling")])
def test_the_files_are_those_that_t5x_wrote(run, name, tmp_path):
    assert run(name) == 0
    assert files_in(tmp_path / "out") == approximately(written_by_t5x(name), 2e-4)


def test_with_bfloat16_activations_most_predictions_are_the_same(run, tmp_path, capsys):
    """The others are those that T5X gives when it does not round its activations."""
    name = "news-predict.jsonl-00000-of-00001"
    assert run("stock") == 0
    assert "T5Config.dtype is bfloat16" in capsys.readouterr().err
    files = files_in(tmp_path / "out")
    assert files == written_by_t5x("stock_in_float32")
    rounded = written_by_t5x("stock")[name]
    assert sum(ours == theirs for ours, theirs in zip(files[name], rounded, strict=True)) >= 8


def test_samples_have_the_probabilities_that_t5x_gives_them(run, tmp_path):
    name = "notes-predict_with_aux.jsonl-00000-of-00001"
    assert run("sampling", "--gin.TREE=4") == 0
    pairs = zip(files_in(tmp_path / "out")[name], written_by_t5x("sampling")[name], strict=True)
    for records in pairs:
        ours, theirs = (
            dict(zip(map(tuple, each["prediction_tokens"]), each["aux"]["scores"], strict=True))
            for each in records
        )
        shared = ours.keys() & theirs.keys()
        assert [ours[x] for x in shared] == pytest.approx([theirs[x] for x in shared], abs=1e-4)
        assert sum(math.exp(ours[tokens]) for tokens in shared) > 0.5
        assert sum(map(math.exp, (ours | theirs).values())) < 1.0001  # None is beyond the filter.
        assert records[0]["aux"]["scores"] == sorted(records[0]["aux"]["scores"])


def test_config_gin_repeats_the_run_and_a_second_run_decodes_nothing(run, tmp_path, capsys):
    assert run("beams") == 0
    config = tmp_path / "out/config.gin"
    again = ["infer", f"--gin_file={config}"]
    assert main([*again, f"--gin.INFER_OUTPUT_DIR='{tmp_path}/again'"]) == 0
    assert files_in(tmp_path / "again") == files_in(tmp_path / "out")

    capsys.readouterr()
    text = config.read_text()
    assert main(again) == 0
    assert "Loading" not in capsys.readouterr().err
    assert config.read_text() == text
    assert main([*again, "--gin.RestoreCheckpointConfig.dtype='float32'"]) == 2
    assert "was begun with" in capsys.readouterr().err

    config.write_text(text + "GAMMA = 'auto'\n")
    assert main(again) == 0
    assert config.read_text() == text + "GAMMA = 'auto'\n"


def test_our_own_gin_files_give_the_same_run(run, t5x_models, tmp_path):
    bindings = {
        "CHECKPOINT_PATH": f"{t5x_models}/v1_0-orbax",
        "INFER_OUTPUT_DIR": f"{tmp_path}/own",
        "MIXTURE_OR_TASK_MODULE": "user_tasks",
        "MIXTURE_OR_TASK_NAME": "news",
        "TASK_FEATURE_LENGTHS": {"inputs": 16, "targets": 12},
        "data.trim": True,
        "generate.num_beams": 4,
        "generate.beam_rules": "t5x",
        "generate.length_penalty": 1.5,
        "infer.mode": "predict_with_aux",
        "infer.output_ids": True,
        "infer.restore_dtype": "bfloat16",
        "infer.t5x_format": True,
    }
    flags = [f"--gin.{name}={value!r}" for name, value in bindings.items()]
    assert main(["infer", "--gin_file=gin/runs/infer.gin", *flags]) == 0
    assert files_in(tmp_path / "own") == approximately(written_by_t5x("beams"), 2e-4)


def test_bindings_that_change_nothing_are_named(run, capsys):
    assert (
        run("one_beam", "--gin.PjitPartitioner.num_partitions=8", "--gin.DRAFT_CHECKPOINT='a'") == 0
    )
    said = capsys.readouterr().err
    for name in ("beam_search.alpha", "sample.topk", "file.output_ids", "num_partitions"):
        assert name in said
    assert "batch_size" not in said.partition("\n")[0]
    assert "DRAFT_CHECKPOINT; did you mean DRAFT_CHECKPOINT_PATH?" in said


PREDICT = "models.EncoderDecoderModel.predict_batch_with_aux"
SAMPLE = "EncoderDecoderModel.decode_fn=@temperature_sample"
DYNAMIC = "from __gin__ import dynamic_registration\n"
MISTAKES = [
    ([f"{PREDICT}.prompt_with_targets=True"], "honour t5x.models.Enc"),
    ([f"{PREDICT}.decoder_params={{'eos_id': 5}}"], "beam_search.eos_id = 5"),
    (["beam_search.min_log_prob=-3.0"], "beam_search.min_log_prob = -3.0"),
    (["beam_search.alpha=-1.0"], "beam_search.alpha = -1.0"),
    (["beam_search.max_decode_len=13"], "max_decode_len must be"),
    (["beam_search.alfa=1.0"], "beam_search.alfa"),
    ([SAMPLE, "temperature_sample.topp=0.9"], "bind topk = 0"),
    ([SAMPLE, "temperature_sample.temperature=[1.0, 2.0]"], "give one number"),
    ([SAMPLE, "temperature_sample.logit_callback_fn=@seqio.Feature"], "logit_callback_fn = @"),
    (["from t5x import decoding", "EncoderDecoderModel.decode_fn=@decoding.mine"], "decode_fn = @"),
    (["from t5x import models", "MODEL=@models.DecoderOnlyModel()"], "DecoderOnlyModel"),
    (["from t5x.examples.t5 import layers", "layers.MlpBlock.dtype=1"], "MlpBlock.dtype"),
    (["EncoderDecoderModel.feature_converter_cls=@seqio.Feature"], "feature_converter_cls"),
    (["RestoreCheckpointConfig.assignment_map=[('a', 'b')]"], "assignment_map"),
    (["RestoreCheckpointConfig.dtype='int8'"], "cannot be restored as 'int8'"),
    (["infer.merge_chunked_results=False"], "merge_chunked_results = False"),
    (["infer.mode='score'", "score_batch.return_intermediates=True"], "return_intermediates"),
    (["T5Config.mlp_activations=('tanh',)"], "mlp_activations"),
    (["T5Config.dtype='float16'"], "T5Config.dtype = 'float16'"),
    (["T5Config.emb_dim=16"], "has width=8, but the architecture says 16"),
    (["T5Config.logits_via_embedding=False"], "has tied=True"),
    (["VOCABULARY=@seqio.ByteVocabulary()"], "bind VOCABULARY to the task's"),
    (["SentencePieceVocabulary.sentencepiece_model_file='absent'"], "cannot read the vocabulary"),
    (["DatasetConfig.use_cached=True"], "no cache of news"),
    (["DatasetConfig.bach_size=2"], "DatasetConfig.bach_size"),
    (["TASK_FEATURE_LENGTHS={'inputs': 8}"], "lengths for inputs and targets"),
    (["TASK_FEATURE_LENGTHS=%ABSENT"], "the macro ABSENT has no value"),
    (["TASK_FEATURE_LENGTHS=%TASK_FEATURE_LENGTHS"], "defined by itself"),
    (["include 't5x/configs/runs/absent.gin'"], "only those for inference"),
    (["import __main__ as script", "script.evaluate.model=1"], "replaces only t5x.infer"),
    ([f"{DYNAMIC}import json as models\nmodels.DecoderParams.num_decodes=2"], "no attribute"),
    (["import absent_tasks"], "cannot import absent_tasks"),
]


@pytest.mark.parametrize("bindings, message", MISTAKES, ids=[each[1] for each in MISTAKES])
def test_what_cannot_be_honoured_is_refused_before_any_work(
    run, bindings, message, tmp_path, capsys
):
    assert run("beams", *(f"--gin_bindings={each}" for each in bindings)) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not (tmp_path / "out").exists()


def test_references_to_what_t5x_uses_anyway(run, tmp_path):
    lines = [
        "import jax.numpy",
        "import seqio",
        "from t5x import checkpoints",
        "EncoderDecoderModel.feature_converter_cls = @seqio.EncDecFeatureConverter",
        "RestoreCheckpointConfig.checkpointer_cls = @checkpoints.Checkpointer",
        "T5Config.dtype = @jax.numpy.float32",
    ]
    (tmp_path / "usual.gin").write_text(DYNAMIC + "\r\n".join(lines), "utf-8-sig")
    assert run("beams", f"--gin_file={tmp_path}/usual.gin") == 0
    assert files_in(tmp_path / "out") == approximately(written_by_t5x("beams"), 2e-4)


@pytest.mark.parametrize("package, remedy", [("t5", "--no-deps t5"), ("t5x", "move the tasks")])
def test_a_task_module_that_imports_what_is_not_installed(
    run, package, remedy, tmp_path, monkeypatch, capsys
):
    (tmp_path / "needy.py").write_text(f"import {package}")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, package, None)
    assert run("beams", "--gin.MIXTURE_OR_TASK_MODULE='needy'") == 2
    assert remedy in capsys.readouterr().err


def settings(model, run="t5x/configs/runs/infer.gin"):
    macros = ("CHECKPOINT_PATH", "INFER_OUTPUT_DIR", "MIXTURE_OR_TASK_NAME")
    bindings = [f"{name} = 'a'" for name in macros]
    bindings.append("TASK_FEATURE_LENGTHS = {'inputs': 8, 'targets': 8}")
    bound = read_gin(["load", "generate", "data", "infer"], [model, run], bindings)
    vocabulary = bound["data"].pop("vocabularies")[0]
    return dict(bound), getattr(vocabulary, "sentencepiece_model_file", type(vocabulary).__name__)


@pytest.mark.parametrize("family", ["t5_1_0", "t5_1_1"])
def test_the_built_in_sizes_are_those_of_our_own_model_files(family):
    for size in includes.SIZES[family]:
        own = read_gin(["load"], [f"gin/models/{family}_{size.lower()}.gin"])["load"]
        bound, _ = settings(f"/a/clone/that/is/gone/t5x/examples/t5/{family}/{size}.gin")
        assert bound["load"]["architecture"] == own["architecture"]


@pytest.mark.skipif(T5X is None, reason="T5X is not on PYTHONPATH")
def test_the_built_in_files_give_what_t5xs_own_do(monkeypatch):
    root = Path(T5X.origin).parents[1]
    models = [name for name in includes.INCLUDES if "/examples/" in name and "wmt" not in name]
    real = [settings(name) for name in models]
    monkeypatch.setattr(sys, "path", [each for each in sys.path if Path(each) != root])
    assert [settings(name) for name in models] == real
