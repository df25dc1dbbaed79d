"""How transformers' configurations and tensor names map to a `CausalModel`'s."""

import re
from typing import Any

from spec_jax.checkpoints.huggingface_defaults import DEFAULTS
from spec_jax.checkpoints.weight_files import Description, Source, Tensors, differ
from spec_jax.errors import InputError
from spec_jax.hardware.backend import Activation
from spec_jax.models.causal_config import CausalConfig
from spec_jax.models.rotary import Llama3Scaling

# Plain "gelu" is absent: there it means the exact function, and ours is the tanh form.
ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu_new": "gelu",
    "gelu_pytorch_tanh": "gelu",
    "gelu_fast": "gelu",
}
# Options that are implemented with only this value.
GPT2_FIXED = {
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
    "is_causal": True,
}
GPT2_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}
GPT2_NAMES = {
    "token_embedder": "wte",
    "position_embedder": "wpe",
    "decoder_norm": "ln_f",
    "pre_attention_layer_norm": "ln_1",
    "pre_mlp_layer_norm": "ln_2",
    **dict.fromkeys(("query", "key", "value"), "attn.c_attn"),
    "out": "attn.c_proj",
    "wi": "mlp.c_fc",
    "wo": "mlp.c_proj",
}
LLAMA_NAMES = {
    "token_embedder": "embed_tokens",
    "decoder_norm": "norm",
    "pre_attention_layer_norm": "input_layernorm",
    "pre_mlp_layer_norm": "post_attention_layernorm",
    **{name: f"self_attn.{name[0]}_proj" for name in ("query", "key", "value", "out")},
    **{f"{name}_norm": f"self_attn.{name[0]}_norm" for name in ("query", "key")},
    "wi_0": "mlp.gate_proj",
    "wi_1": "mlp.up_proj",
    "wo": "mlp.down_proj",
}
THIRDS = {"query": 0, "key": 1, "value": 2}
OUTPUT = "lm_head.weight"
BUFFERS = re.compile(r"\.(attn\.(masked_)?bias|rotary_emb\.inv_freq)$")  # Saved by older versions.


def describe_gpt2(settings: dict[str, Any], tensors: Tensors) -> Description:
    settings = completed(settings, GPT2_ALIASES)
    _require(settings, GPT2_FIXED)
    root = "" if "wpe.weight" in tensors else "transformer."
    width, heads = settings["n_embd"], settings["n_head"]
    config = CausalConfig(
        vocab_size=settings["vocab_size"],
        width=width,
        heads=heads,
        cached_heads=heads,
        head_size=width // heads,
        mlp_width=settings.get("n_inner") or 4 * width,
        decoder_layers=settings["n_layer"],
        context_length=settings["n_positions"],
        activation=activation("activation_function", settings["activation_function"]),
        gated=False,
        tied=bool(settings["tie_word_embeddings"])
        and not differ(tensors, OUTPUT, f"{root}wte.weight"),
        epsilon=settings["layer_norm_epsilon"],
        layer_norms=True,
        rotary_theta=None,
        input_biases=True,
        output_bias=True,
        mlp_biases=True,
    )
    sources = {
        name: _source(name, root, "h", GPT2_NAMES)._replace(third=THIRDS.get(_owner(name)))
        for name in config.parameter_shapes()
    }
    return Description(config, _tie(config, sources, tensors), _unused(tensors))


def describe_llama(settings: dict[str, Any], tensors: Tensors) -> Description:
    """Llama, Mistral, Qwen2 and Qwen3."""
    settings = completed(settings, {})
    _require(settings, {"is_causal": True})
    root = "" if "norm.weight" in tensors else "model."
    kind, width = settings["model_type"], settings["hidden_size"]
    heads = settings["num_attention_heads"]
    biased = kind in ("llama", "qwen3") and settings.get("attention_bias", False)
    theta, scaling = _rotary(settings)
    config = CausalConfig(
        vocab_size=settings["vocab_size"],
        width=width,
        heads=heads,
        cached_heads=settings.get("num_key_value_heads") or heads,
        head_size=settings.get("head_dim") or width // heads,
        mlp_width=settings["intermediate_size"],
        decoder_layers=settings["num_hidden_layers"],
        context_length=settings["max_position_embeddings"],
        activation=activation("hidden_act", settings["hidden_act"]),
        tied=bool(settings["tie_word_embeddings"])
        and not differ(tensors, OUTPUT, f"{root}embed_tokens.weight"),
        epsilon=settings["rms_norm_eps"],
        rotary_theta=theta,
        rotary_scaling=scaling,
        input_biases=biased or kind == "qwen2",
        output_bias=biased,
        mlp_biases=kind == "llama" and settings.get("mlp_bias", False),
        head_norms=kind == "qwen3",
    )
    sources = {
        name: _source(name, root, "layers", LLAMA_NAMES)._replace(
            transposed=name.endswith("kernel")
        )
        for name in config.parameter_shapes()
    }
    return Description(
        config, _tie(config, sources, tensors), _unused(tensors), _sliding_window(settings)
    )


def _rotary(settings: dict[str, Any]) -> tuple[float, Llama3Scaling | None]:
    key = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    rope = settings | (settings.get(key) or {})
    _require(rope, {"partial_rotary_factor": 1.0})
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


def activation(key: str, name: str) -> Activation:
    """`key` is the entry that chose it."""
    if name not in ACTIVATIONS:
        raise InputError(f"{key}={name!r} is not implemented; {', '.join(ACTIVATIONS)} are")
    return ACTIVATIONS[name]


def completed(settings: dict[str, Any], aliases: dict[str, str]) -> dict[str, Any]:
    """With a default for each missing entry, and each of `aliases` under its usual name."""
    renamed = {name: settings[alias] for alias, name in aliases.items() if alias in settings}
    return DEFAULTS[settings["model_type"]] | settings | renamed


def _tie(config: CausalConfig, sources: dict[str, Source], tensors: Tensors) -> dict[str, Source]:
    """A tied matrix may be stored under either of its names."""
    name = "token_embedder/embedding"
    only_as_output = config.tied and OUTPUT in tensors and sources[name].name not in tensors
    return sources | {name: Source(OUTPUT)} if only_as_output else sources


def _require(settings: dict[str, Any], fixed: dict[str, Any]) -> None:
    for key, value in fixed.items():
        if settings.get(key) not in (None, value):
            raise InputError(f"{key}={settings[key]!r} is not implemented; only {value!r} is")


def _owner(name: str) -> str:
    return name.split("/")[-2].removesuffix("_bias")


def _source(name: str, root: str, stack: str, names: dict[str, str]) -> Source:
    if _owner(name) == "logits_dense":
        return Source(OUTPUT, transposed=True)
    layer = re.search(r"layers_(\d+)", name)
    place = f"{root}{stack}.{layer[1]}." if layer else root
    return Source(f"{place}{names[_owner(name)]}.{'bias' if name.endswith('bias') else 'weight'}")


def _unused(tensors: Tensors) -> set[str]:
    return {OUTPUT, *filter(BUFFERS.search, tensors)}
