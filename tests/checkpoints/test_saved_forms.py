"""Tiny models saved in the ways that people save them, against transformers' log-probabilities."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from flax import serialization, traverse_util
from safetensors.numpy import load_file, save_file

from spec_jax import InputError
from spec_jax.checkpoints.checkpoint import load_model
from spec_jax.checkpoints.formats import locate
from spec_jax.hardware.choice import choose_placement
from spec_jax.runtime.scoring import answer_log_probs
from tests.checkpoints.test_huggingface import edit_config

CONFIGS = {
    "t5": {"d_model": 8, "d_kv": 4, "d_ff": 12, "num_layers": 1, "num_heads": 2},
    "gpt2": {"n_embd": 8, "n_layer": 1, "n_head": 2},
    "llama": {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1},
}
CONFIGS["t5"] |= {"decoder_start_token_id": 0}
CONFIGS["llama"] |= {"num_attention_heads": 2, "tie_word_embeddings": True}
SQUARE = {  # So that only the layout tells a matrix from its transpose.
    "t5": "decoder.block.0.layer.0.SelfAttention.v",
    "gpt2": "transformer.h.0.attn.c_proj",
    "llama": "model.layers.0.self_attn.v_proj",
}
PROMPT, ANSWER = [3, 4, 5], [6, 7, 8]


def kind_of(family):
    auto = "AutoModelForSeq2SeqLM" if family == "t5" else "AutoModelForCausalLM"
    return getattr(transformers, auto)


@pytest.fixture(params=CONFIGS)
def saved(request, tmp_path):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        request.param, vocab_size=16, **CONFIGS[request.param]
    )
    model = kind_of(request.param).from_config(config).eval()
    for weights in model.parameters():
        weights.data.normal_(std=0.5)
    model.save_pretrained(tmp_path / "base")
    return model, tmp_path / "base"


def assert_same_scores(folder, model):
    ids = torch.tensor([PROMPT]), torch.tensor([ANSWER])
    if model.config.is_encoder_decoder:
        logits = model(ids[0], labels=ids[1]).logits[0]
    else:
        logits = model(torch.cat(ids, 1)).logits[0, len(PROMPT) - 1 : -1]
    expected = logits.log_softmax(-1)[range(len(ANSWER)), ANSWER].sum().item()
    ours = load_model(locate(folder)(), choose_placement("float32"))
    score = answer_log_probs(ours, PROMPT, ANSWER)[range(len(ANSWER)), ANSWER].sum()
    assert score == pytest.approx(expected, abs=1e-4)


def in_flax(model, folder):
    """Takes the weights out of `folder`, with the paths of transformers' Flax models."""
    flat = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        *path, leaf = name.split(".")
        module = model.get_submodule(".".join(path))
        if isinstance(module, torch.nn.Embedding):
            leaf = "embedding"
        elif leaf == "weight" and tensor.ndim > 1:
            leaf, tensor = "kernel", np.ascontiguousarray(tensor.T)
        elif leaf == "weight" and isinstance(module, torch.nn.LayerNorm):
            leaf = "scale"
        flat[(*(["lm_head"] if path == ["proj_out"] else path), leaf)] = tensor
    (folder / "model.safetensors").unlink()
    return flat


@pytest.mark.parametrize("family", ["bart", "mbart", "marian", "whisper"])
@pytest.mark.parametrize("file", ["flax_model.msgpack", "model.safetensors"])
def test_flax_names_that_follow_no_rule(family, file, tmp_path):
    """The BARTs have a bias at the top level. Whisper has convolutions, and renames its output."""
    sizes = {"vocab_size": 16, "d_model": 8, "tie_word_embeddings": family != "whisper"}
    for stack in "encoder", "decoder":
        sizes |= {f"{stack}_layers": 1, f"{stack}_attention_heads": 2, f"{stack}_ffn_dim": 12}
    ids = {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")}
    kind = "AutoModelForSpeechSeq2Seq" if family == "whisper" else "AutoModelForSeq2SeqLM"
    config = transformers.AutoConfig.for_model(family, **sizes, **ids)
    model = getattr(transformers, kind).from_config(config)
    getattr(model, "final_logits_bias", torch.zeros(1)).normal_()
    for folder in "torch", "flax":
        model.save_pretrained(tmp_path / folder)
    flat, path = in_flax(model, tmp_path / "flax"), tmp_path / "flax" / file
    if file.endswith(".msgpack"):
        path.write_bytes(serialization.msgpack_serialize(traverse_util.unflatten_dict(flat)))
    else:
        save_file({".".join(keys): each for keys, each in flat.items()}, path, {"format": "flax"})
    expected, found = (locate(tmp_path / folder)() for folder in ("torch", "flax"))
    assert found.config == expected.config
    for name in expected.config.parameter_shapes():
        np.testing.assert_array_equal(found.read_checked(name), expected.read(name))


@pytest.mark.parametrize("shards", [1, 2])
def test_flax(saved, shards, monkeypatch):
    model, folder = saved
    flat = in_flax(model, folder)
    names = ["flax_model.msgpack"] if shards == 1 else ["first.msgpack", "second.msgpack"]
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", 400)  # As a very large tensor is split.
    for index, name in enumerate(names):
        part = traverse_util.unflatten_dict(dict(list(flat.items())[index::shards]))
        (folder / name).write_bytes(serialization.msgpack_serialize(part))
    index = {"weight_map": dict(enumerate(names))}
    (folder / "flax_model.msgpack.index.json").write_text(json.dumps(index))
    assert_same_scores(folder, model)
    (folder / names[0]).write_bytes((folder / names[0]).read_bytes()[:-9])
    with pytest.raises(InputError, match=f"{names[0]} is damaged"):
        locate(folder)()


def test_tied_weights_under_the_outputs_name(saved):
    model, folder = saved
    tensors = load_file(folder / "model.safetensors")
    name = next(name for name, tensor in tensors.items() if tensor.shape == (16, 8))
    tensors["lm_head.weight"] = tensors.pop(name)
    save_file(tensors, folder / "model.safetensors")
    assert_same_scores(folder, model)


@pytest.mark.parametrize("saved", ["t5"], indirect=True)
def test_dense_act_fn_has_the_last_word(saved):
    _, folder = saved
    edit_config(folder, dense_act_fn="silu")
    assert_same_scores(folder, kind_of("t5").from_pretrained(folder))


def test_an_adapter_is_merged(saved, tmp_path):
    """The reference adds the adapter's output to the module's, as PEFT does."""
    model, base = saved
    (folder := tmp_path / "adapter").mkdir()
    tensors, square = {}, SQUARE[model.config.model_type]
    for name, outputs, scale in (square, 8, 6 / 2), ("lm_head", 16, 3 / 2):
        down, up = torch.randn(2, 8) / 3, torch.randn(outputs, 2) / 3
        tensors[f"base_model.model.{name}.lora_A.weight"] = down.numpy()
        tensors[f"base_model.model.{name}.lora_B.weight"] = up.numpy()
        change = scale * down.T @ up.T
        model.get_submodule(name).register_forward_hook(lambda _, x, y, c=change: y + x[0] @ c)
    name, norm = [(name, each) for name, each in model.named_parameters() if each.ndim == 1][-1]
    tensors[f"base_model.model.{name}"] = norm.data.add_(1).numpy()  # As `modules_to_save` does.
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "base_model_name_or_path": str(base), "lora_alpha": 6}
    settings |= {"alpha_pattern": {"lm_head": 3}, "lora_dropout": 0.1, "use_dora": False}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    assert_same_scores(folder, model)

    save_file(tensors | {"x.lora_A.weight": np.ones(1)}, folder / "adapter_model.safetensors")
    with pytest.raises(InputError, match=r"no place for its x\.lora_A"):
        locate(folder)()
    shutil.rmtree(base)
    with pytest.raises(InputError, match=r"the base model of the adapter .* does not exist"):
        locate(folder)
    variants = {"use_dora": True, "kasa_config": {"beta": 1}, "init_lora_weights": "pissa"}
    for key, value in (variants | {"peft_type": "IA3"}).items():
        (folder / "adapter_config.json").write_text(json.dumps(settings | {key: value}))
        with pytest.raises(InputError, match=f"{key}=.* is not implemented"):
            locate(folder)


@pytest.mark.parametrize("saved", ["llama"], indirect=True)
def test_a_rank_stabilised_adapter_of_the_embedding(saved, tmp_path):
    """It must leave the tied output as it was."""
    model, base = saved
    down, up, name = torch.randn(4, 16) / 3, torch.randn(8, 4) / 3, "model.embed_tokens"
    change = 6 / 2 * down.T @ up.T
    model.get_submodule(name).register_forward_hook(lambda _, x, y: y + change[x[0]])
    factors = {"A": down.numpy(), "B": up.numpy()}
    tensors = {f"base_model.model.{name}.lora_embedding_{key}": f for key, f in factors.items()}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "base_model_name_or_path": str(base), "lora_alpha": 6}
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings | {"use_rslora": True}))
    assert_same_scores(tmp_path, model)


@pytest.mark.parametrize("saved", ["t5"], indirect=True)
def test_start_tokens_and_embeddings_that_differ(saved):
    _, folder = saved
    tensors = load_file(folder / "model.safetensors")
    for number, stack in enumerate(("encoder", "decoder"), 1):
        tensors[f"{stack}.embed_tokens.weight"] = np.roll(tensors["shared.weight"], number, 0)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    assert_same_scores(folder, kind_of("t5").from_pretrained(folder))
    for settings, start in [({"decoder_start_token_id": 9}, 9), ({}, 3)]:
        (folder / "generation_config.json").write_text(json.dumps(settings | {"bos_token_id": 3}))
        assert locate(folder)().config.start_token == start
