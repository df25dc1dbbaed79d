"""Llama, Mistral, Qwen2 and Qwen3, and their checkpoints from transformers."""

from typing import Any

from spec_jax.errors import InputError
from spec_jax.models import pretrained
from spec_jax.models.causal import CausalConfig, unused_tensors
from spec_jax.models.positions import Llama3Scaling
from spec_jax.models.pretrained import CheckpointLayout, Family, Tensors

LLAMA: dict[str, Any] = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000,
    "tie_word_embeddings": False,
    "eos_token_id": 2,
}
MISTRAL = LLAMA | {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}
QWEN = LLAMA | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
    "eos_token_id": None,
}
DEFAULTS = {"llama": LLAMA, "mistral": MISTRAL, "qwen2": QWEN, "qwen3": QWEN | {"head_dim": 128}}
RENAMES = {
    "decoder/layers_": "layers.",
    "decoder/decoder_norm": "norm",
    "pre_attention_layer_norm": "input_layernorm",
    "pre_mlp_layer_norm": "post_attention_layernorm",
    **{f"attention/{name}_norm": f"self_attn.{name[0]}_norm" for name in ("query", "key")},
    **{f"attention/{n}": f"self_attn.{n[0]}_proj" for n in ("query", "key", "value", "out")},
    "mlp/wi_0": "mlp.gate_proj",
    "mlp/wi_1": "mlp.up_proj",
    "mlp/wo": "mlp.down_proj",
}


def layout(settings: dict[str, Any], tensors: Tensors) -> CheckpointLayout:
    pretrained.require(settings, {"is_causal": True})
    root = "" if "norm.weight" in tensors else "model."
    kind, width = settings["model_type"], settings["hidden_size"]
    heads = settings["num_attention_heads"]
    biased = kind in ("llama", "qwen3") and settings.get("attention_bias", False)
    theta, scaling = _rotary(settings)
    claims_tied = settings["tie_word_embeddings"]
    embeddings = pretrained.find_embeddings(tensors, claims_tied, f"{root}embed_tokens.weight")
    config = CausalConfig(
        vocab_size=settings["vocab_size"],
        width=width,
        heads=heads,
        cached_heads=settings.get("num_key_value_heads") or heads,
        head_size=settings.get("head_dim") or width // heads,
        mlp_width=settings["intermediate_size"],
        decoder_layers=settings["num_hidden_layers"],
        context_length=settings["max_position_embeddings"],
        activation=pretrained.activation("hidden_act", settings["hidden_act"]),
        tied=embeddings.tied,
        epsilon=settings["rms_norm_eps"],
        rotary_theta=theta,
        rotary_scaling=scaling,
        input_biases=biased or kind == "qwen2",
        output_bias=biased,
        mlp_biases=kind == "llama" and settings.get("mlp_bias", False),
        head_norms=kind == "qwen3",
    )
    sources = pretrained.tensor_sources(config, embeddings, root, RENAMES)
    return CheckpointLayout(config, sources, unused_tensors(tensors), _sliding_window(settings))


def _rotary(settings: dict[str, Any]) -> tuple[float, Llama3Scaling | None]:
    key = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    rope = settings | (settings.get(key) or {})
    pretrained.require(rope, {"partial_rotary_factor": 1.0})
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind not in ("default", "llama3"):
        raise InputError(f"{key} of the type {kind!r} is not implemented; default and llama3 are")
    if any(isinstance(value, dict) for value in (settings.get(key) or {}).values()):
        raise InputError(f"{key} for each type of layer is not implemented")
    # transformers prefers this one entry outside the rotary settings to the one inside.
    original = "original_max_position_embeddings"
    rope[original] = settings.get(original, rope.get(original, settings["max_position_embeddings"]))
    fields = (rope[name] for name in Llama3Scaling._fields)
    scaling = Llama3Scaling(*fields) if kind == "llama3" else None
    return float(rope["rope_theta"]), scaling


def _sliding_window(settings: dict[str, Any]) -> int | None:
    """The window, if any layer uses one."""
    window: int | None = settings.get("sliding_window")
    # Llama has no window of its own, but transformers' cache obeys one.
    if settings["model_type"] in ("llama", "mistral"):
        return window
    if not settings.get("use_sliding_window"):
        return None
    if kinds := settings.get("layer_types"):
        return window if set(kinds) != {"full_attention"} else None
    return window if settings["max_window_layers"] < settings["num_hidden_layers"] else None


FAMILY = Family(CausalConfig, DEFAULTS, layout, embedding_names=("model.embed_tokens.weight",))
