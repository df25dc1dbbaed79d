"""GPT-2, and its checkpoints from transformers."""

from typing import Any

from spec_jax.models import pretrained
from spec_jax.models.causal import CausalConfig, unused_tensors
from spec_jax.models.pretrained import CheckpointLayout, Family, Tensors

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
RENAMES = {
    "decoder/layers_": "h.",
    "decoder/position_embedder": "wpe",
    "decoder/decoder_norm": "ln_f",
    "pre_attention_layer_norm": "ln_1",
    "pre_mlp_layer_norm": "ln_2",
    "attention/(query|key|value)": "attn.c_attn",
    "attention/out": "attn.c_proj",
    "mlp/wi": "mlp.c_fc",
    "mlp/wo": "mlp.c_proj",
}
THIRDS = {"query": 0, "key": 1, "value": 2}


def layout(settings: dict[str, Any], tensors: Tensors) -> CheckpointLayout:
    pretrained.require(settings, FIXED)
    root = "" if "wpe.weight" in tensors else "transformer."
    width, heads = settings["n_embd"], settings["n_head"]
    claims_tied = settings["tie_word_embeddings"]
    embeddings = pretrained.find_embeddings(tensors, claims_tied, f"{root}wte.weight")
    config = CausalConfig(
        vocab_size=settings["vocab_size"],
        width=width,
        heads=heads,
        cached_heads=heads,
        head_size=width // heads,
        mlp_width=settings.get("n_inner") or 4 * width,
        decoder_layers=settings["n_layer"],
        context_length=settings["n_positions"],
        activation=pretrained.activation("activation_function", settings["activation_function"]),
        gated=False,
        tied=embeddings.tied,
        epsilon=settings["layer_norm_epsilon"],
        layer_norms=True,
        rotary_theta=None,
        input_biases=True,
        output_bias=True,
        mlp_biases=True,
    )
    sources = pretrained.tensor_sources(config, embeddings, root, RENAMES)
    for name in sources:
        if "/layers_" in name:  # GPT-2's layers store [inputs, outputs], as a kernel is.
            third = THIRDS.get(name.split("/")[-2].removesuffix("_bias"))
            sources[name] = sources[name]._replace(transposed=False, third=third)
    return CheckpointLayout(config, sources, unused_tensors(tensors))


FAMILY = Family(
    CausalConfig,
    {"gpt2": DEFAULTS},
    layout,
    embedding_names=("transformer.wte.weight",),
    aliases=ALIASES,
    adapter_prefix="transformer.",
)
