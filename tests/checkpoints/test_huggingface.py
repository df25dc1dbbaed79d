import json
import shutil

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import spec_jax
from spec_jax.checkpoints.huggingface import HuggingFaceModel
from spec_jax.checkpoints.repository import Repository
from spec_jax.checkpoints.weight_files import bytes_to_download
from tests.conftest import FLAN_SMALL, T5_SMALL


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "model")


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def rewrite_tensors(folder, change):
    for path in folder.glob("*.safetensors"):
        save_file({name: change(tensor) for name, tensor in load_file(path).items()}, path)


def refused(message, *arguments, **options):
    with pytest.raises(spec_jax.InputError, match=message) as caught:
        spec_jax.load(*arguments, **options)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"model_type": "pegasus"}, "type 'pegasus'"),
        ({"feed_forward_proj": "mish", "dense_act_fn": "mish"}, "not implemented"),
        ({"dense_act_fn": "mish"}, "dense_act_fn='mish' is not implemented"),
        ({"is_gated_act": False}, "lacks 3 tensors"),
        ({"pruned_heads": {"0": [1]}}, "pruned_heads"),
        ({"num_layers": 2}, "lacks 9 tensors"),
        ({"num_decoder_layers": 1}, "no place for"),
        ({"d_ff": 41}, "has the shape"),
        ({"vocab_size": 31000}, "vocabulary of 31000"),
    ],
)
def test_a_configuration_that_does_not_fit_is_refused(folder, changes, message):
    edit_config(folder, **changes)
    refused(message, folder)


def test_damaged_and_missing_files_are_named(folder):
    shard = min(folder.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-9])
    refused(f"{shard.name} is damaged", folder)
    shard.unlink()
    refused(f"lacks {shard.name}", folder)
    (folder / "model.safetensors.index.json").unlink()
    refused("has no weights", folder)
    (folder / "pytorch_model.bin").write_bytes(b"never opened")
    refused("only pickled weights.*save_pretrained", folder)
    (folder / "tokenizer.json").write_text("{}")
    refused("not a readable tokenizer", folder)
    (folder / "config.json").write_text("{")
    refused("cannot read .*config.json", folder)
    (folder / "config.json").unlink()
    refused("no config.json", folder)


def test_integer_weights_are_refused(folder):
    rewrite_tensors(folder, lambda tensor: tensor.astype(np.int8))
    refused("is I8", folder)


def test_unknown_models_are_refused(tmp_path, monkeypatch):
    refused("does not exist", tmp_path / "absent")
    refused("neither a folder nor a model", "not/a/name")
    refused("hub name or its folder", None)

    def offline(*_, **__):
        raise huggingface_hub.errors.LocalEntryNotFoundError("no connection")

    for name in ("get_hf_file_metadata", "hf_hub_download"):
        monkeypatch.setattr(huggingface_hub, name, offline)
    refused("no connection.*check the name", "google-t5/t5-smol")


def test_a_draft_with_other_pieces_is_refused_though_the_sizes_agree(folder):
    path = folder / "tokenizer.json"
    path.write_text(path.read_text().replace('"▁house"', '"▁houze"'))
    refused("does not share the target's vocabulary.*houze", T5_SMALL, draft=folder)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
def test_narrow_checkpoints_keep_their_values(folder, dtype):
    rewrite_tensors(folder, lambda tensor: tensor.astype(dtype))
    results = [
        spec_jax.load(folder, dtype=d).generate("Hi", max_new_tokens=5) for d in ("auto", "float32")
    ]
    assert results[0] == results[1]


def test_broken_weights_are_an_error_and_not_text(folder):
    rewrite_tensors(folder, lambda tensor: tensor * np.float32("nan"))
    with pytest.raises(spec_jax.DecodingError, match="NaN"):
        spec_jax.load(folder).generate("Hi")


@pytest.mark.parametrize("name, dtype", [(T5_SMALL, np.uint16), (FLAN_SMALL, np.float32)])
def test_a_target_is_narrowed_only_where_nothing_is_lost(name, dtype):
    params = spec_jax.load(name).engine.parts.target.params
    assert {leaf.dtype for leaf in jax.tree.leaves(params) if leaf.ndim == 3} == {np.dtype(dtype)}
    table = HuggingFaceModel(Repository(name)).open().read("token_embedder/embedding")
    np.testing.assert_array_equal(
        params["token_embedder"]["embedding"].take(np.arange(999)), table[:999]
    )
    assert bytes_to_download(Repository(name)) == 0


def test_mt5_is_gated_untied_and_unscaled(folder):
    edit_config(folder, model_type="mt5", tie_word_embeddings=True, scale_decoder_outputs=True)
    config = HuggingFaceModel(Repository(folder)).open().config
    assert (config.gated, config.tied, config.scale_logits) == (True, False, False)
