"""How transformers' T5 configuration and tensor names map to T5X's."""

import re
from typing import Any

from spec_jax.checkpoints.huggingface_causal import OUTPUT, activation, completed
from spec_jax.checkpoints.weight_files import Description, Source, Tensors, differ
from spec_jax.models.t5_config import T5Config

# Other names that config.json may use for a size.
ALIASES = {
    "hidden_size": "d_model",
    "num_attention_heads": "num_heads",
    "num_hidden_layers": "num_layers",
    "head_dim": "d_kv",
}
# Applied in order to a T5X name.
RENAMES = [
    (r"/relpos_bias/.*", ".block.0.layer.0.SelfAttention.relative_attention_bias"),
    (r"/(en|de)coder_norm/", ".final_layer_norm/"),
    (r"/layers_(\d+)/", r".block.\1.layer/"),
    (r"/pre_(self_)?attention_layer_norm/", ".0.layer_norm/"),
    (r"/pre_cross_attention_layer_norm/", ".1.layer_norm/"),
    (r"/(self_)?attention/(\w)\w*", r".0.SelfAttention.\2"),
    (r"/encoder_decoder_attention/(\w)\w*", r".1.EncDecAttention.\1"),
    (r"^(encoder.*)/(pre_mlp|mlp)", r"\1.1/\2"),
    (r"^(decoder.*)/(pre_mlp|mlp)", r"\1.2/\2"),
    (r"/pre_mlp_layer_norm/", ".layer_norm/"),
    (r"/mlp/", ".DenseReluDense."),
    (r"/(kernel|scale)$", ""),
]
EMBEDDING_COPIES = ("shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
UNUSED_BIAS = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"


def describe_t5(settings: dict[str, Any], tensors: Tensors) -> Description:
    settings, is_mt5 = completed(settings, ALIASES), settings["model_type"] == "mt5"
    feed_forward = settings["feed_forward_proj"]
    # "gated-gelu" means the tanh form, and a plain "gelu" the exact function.
    implied = "gelu_new" if feed_forward == "gated-gelu" else feed_forward.removeprefix("gated-")
    key = (
        "dense_act_fn" if settings.get("dense_act_fn", implied) != implied else "feed_forward_proj"
    )
    claims_tied = settings["tie_word_embeddings"] is not False
    # A stack uses the embedding that is stored under its own name, or else the shared one.
    copies = (*EMBEDDING_COPIES, *[OUTPUT] * claims_tied)
    shared = next((name for name in copies if name in tensors), copies[0])
    encoders, embedding = (name if name in tensors else shared for name in EMBEDDING_COPIES[1:])
    output = shared if claims_tied and OUTPUT not in tensors else OUTPUT
    config = T5Config(
        vocab_size=settings["vocab_size"],
        width=settings["d_model"],
        heads=settings["num_heads"],
        head_size=settings["d_kv"],
        mlp_width=settings["d_ff"],
        encoder_layers=settings["num_layers"],
        decoder_layers=settings.get("num_decoder_layers") or settings["num_layers"],
        activation=activation(key, settings.get("dense_act_fn", implied)),
        gated=settings.get("is_gated_act", feed_forward.startswith("gated")),
        # Newer configurations always claim to be tied, so a separate matrix has the last word.
        tied=claims_tied and not differ(tensors, output, embedding),
        scale_logits=not is_mt5 and settings.get("scale_decoder_outputs", claims_tied),
        buckets=settings["relative_attention_num_buckets"],
        max_distance=settings["relative_attention_max_distance"],
        epsilon=settings["layer_norm_epsilon"],
        start_token=start_token(settings, 0),
        encoder_embedding=differ(tensors, encoders, embedding),
    )
    sources = {name: Source(_rename(name), transposed=True) for name in config.parameter_shapes()}
    sources["token_embedder/embedding"] = Source(embedding)
    if config.encoder_embedding:
        sources["encoder_embedder/embedding"] = Source(encoders)
    if not config.tied:
        sources["decoder/logits_dense/kernel"] = Source(output, transposed=True)
    return Description(config, sources, {*EMBEDDING_COPIES, UNUSED_BIAS, OUTPUT})


def start_token(settings: dict[str, Any], otherwise: int) -> int:
    """From a config.json or a generation_config.json."""
    named = (settings.get(key) for key in ("decoder_start_token_id", "bos_token_id"))
    return next((token for token in named if token is not None), otherwise)


def _rename(name: str) -> str:
    for pattern, replacement in RENAMES:
        name = re.sub(pattern, replacement, name)
    return f"{name}.weight"
