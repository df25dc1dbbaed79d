"""GPT-2: its checkpoints from transformers, as a `CausalModel`."""

from typing import Any

from spec_jax.models.causal import CausalConfig, checkpoint_layout, owner_of, tensor_source
from spec_jax.models.pretrained import (
    OUTPUT,
    CheckpointLayout,
    Family,
    Tensors,
    activation,
    differ,
    require,
)

DEFAULTS = {
    "vocab_size": 50257,
    "n_positions": 1024,
    "n_embd": 768,
    "n_layer": 12,
    "n_head": 12,
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "tie_word_embeddings": True,
    "eos_token_id": 50256,
}
# Options that are implemented with only this value.
FIXED = {
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
    "is_causal": True,
}
ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}
NAMES = {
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
THIRDS = {"query": 0, "key": 1, "value": 2}


def layout(settings: dict[str, Any], tensors: Tensors) -> CheckpointLayout:
    require(settings, FIXED)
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
        name: tensor_source(name, root, "h", NAMES)._replace(third=THIRDS.get(owner_of(name)))
        for name in config.parameter_shapes()
    }
    return checkpoint_layout(config, sources, tensors)


FAMILY = Family(
    CausalConfig,
    {"gpt2": DEFAULTS},
    layout,
    embedding_names=("transformer.wte.weight",),
    aliases=ALIASES,
    adapter_prefix="transformer.",
)
