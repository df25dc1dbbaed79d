"""Adapters that PEFT itself wrote, against its log-probabilities."""

import dataclasses
import json
import shutil

import peft
import pytest
import torch

from spec_jax import InputError
from spec_jax.checkpoints import lora
from spec_jax.checkpoints.formats import locate
from tests.checkpoints import test_saved_forms
from tests.checkpoints.test_saved_forms import assert_same_scores, kind_of, saved  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's, about tied weights.

EMBEDDINGS = {"t5": "shared", "gpt2": "wte", "llama": "embed_tokens"}
VALUES = {"t5": "v", "gpt2": "c_attn", "llama": "v_proj"}
KINDS = {
    "factors": lambda name: {},
    "saved embedding": lambda name: {"modules_to_save": [name]},
    "saved output": lambda name: {"modules_to_save": ["lm_head"]},
    "both saved": lambda name: {"modules_to_save": ["embed_tokens", "lm_head"]},
    "saved and tied": lambda name: {"modules_to_save": [name], "ensure_weight_tying": True},
    "saved block": lambda name: {"modules_to_save": ["mlp", "DenseReluDense"]},
    "adapted embedding": lambda name: {"target_modules": [name, "lm_head"]},
    "adapted and tied": lambda name: {"target_modules": [name], "ensure_weight_tying": True},
    "rows": lambda name: {"trainable_token_indices": [4, 7]},
    "named rows": lambda name: {"trainable_token_indices": {name: [4, 7]}},
    "biases": lambda name: {"bias": "all"},
}


def trained(base, family, kind="factors", vocab_size=16):
    model = kind_of(family).from_pretrained(base)
    model.resize_token_embeddings(vocab_size, mean_resizing=False)
    settings = {"r": 2, "target_modules": [VALUES[family]]} | KINDS[kind](EMBEDDINGS[family])
    model = peft.get_peft_model(model, peft.LoraConfig(**settings)).eval()
    for weights in model.parameters():
        if weights.requires_grad:
            weights.data += 0.2 * torch.randn_like(weights)
    return model


@pytest.mark.parametrize("added", [0, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_an_adapter_brings_what_it_trained(saved, kind, added, tmp_path, monkeypatch):  # noqa: F811
    model, base = saved
    tuned = trained(base, model.config.model_type, kind, 16 + added)
    tuned.save_pretrained(tmp_path / "adapter")
    monkeypatch.setattr(test_saved_forms, "PROMPT", [3, 4, 15 + added])
    monkeypatch.setattr(test_saved_forms, "ANSWER", [15 + added, 7, 8])
    assert_same_scores(tmp_path / "adapter", tuned)


@pytest.mark.parametrize("saved", ["llama"], indirect=True)
def test_an_adapter_counts_once_whatever_lies_beside_it(saved, tmp_path):  # noqa: F811
    model, base = saved
    tuned, folder = trained(base, "llama"), tmp_path / "adapter"
    tuned.save_pretrained(folder)
    tuned.save_pretrained(shutil.copytree(base, tmp_path / "together"))
    model.config.save_pretrained(folder)
    assert_same_scores(folder, tuned)
    merged = tuned.merge_and_unload()
    merged.save_pretrained(folder)
    assert_same_scores(folder, merged)

    def name_base(adapter, name):
        path = adapter / "adapter_config.json"
        path.write_text(
            json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": name})
        )

    name_base(tmp_path / "together", str(tmp_path / "together"))
    assert_same_scores(tmp_path / "together", merged)
    for name in (None, "/absent", str(tmp_path / "together")):
        name_base(folder, name)
        with pytest.raises(InputError, match=r"merged already, remove its adapter_config\.json"):
            locate(folder)


def test_an_adapter_is_known_by_its_factors(saved, tmp_path, monkeypatch):  # noqa: F811
    model, base = saved
    for name in ("adapter", "other"):
        trained(base, model.config.model_type).save_pretrained(tmp_path / name)

    def identities(checkpoint, recorded=(None, None)):
        return checkpoint.digest(recorded[0]), checkpoint.fingerprint(recorded[1])

    adapter, other = locate(tmp_path / "adapter")(), locate(tmp_path / "other")()
    by_factors = identities(adapter)
    by_product = identities(dataclasses.replace(adapter, read_unmerged=None))
    assert identities(adapter, by_product) == by_product != by_factors
    assert not set(identities(other, by_product)) & {*by_factors, *by_product}

    merge = lora.Adapter._merge  # Another BLAS rounds the product another way.
    monkeypatch.setattr(lora.Adapter, "_merge", lambda *given: merge(*given) * (1 + 2**-22))
    assert identities(locate(tmp_path / "adapter")()) == by_factors
