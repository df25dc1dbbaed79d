"""T5 v1.0, v1.1 and mT5, over T5X's parameter tree, and their checkpoints from transformers."""

import dataclasses
from typing import Any

from spec_jax.hardware.backend import Activation
from spec_jax.models import pretrained
from spec_jax.models.pretrained import OUTPUT, CheckpointLayout, Family, Tensors
from spec_jax.models.transformer import RELATIVE_TABLE, TransformerConfig


@dataclasses.dataclass(frozen=True)
class T5Config(TransformerConfig):
    """The defaults are v1.1's, which Flan-T5 and mT5 share. v1.0 has ReLU and a tied output."""

    vocab_size: int
    width: int
    heads: int
    head_size: int
    mlp_width: int
    encoder_layers: int
    decoder_layers: int
    activation: Activation = "gelu"
    gated: bool = True
    tied: bool = False  # Logits come through the embedding table.
    scale_logits: bool = False  # And are divided by the square root of the width.
    buckets: int = 32
    max_distance: int = 128
    bias_per_layer: bool = False  # As in scanned checkpoints; otherwise a stack shares one table.
    epsilon: float = 1e-6
    start_token: int = 0
    encoder_embedding: bool = False  # The encoder has a table of its own, as an adapter may train.

    kind = "t5"
    has_encoder = can_have_head = defer_encoder_norm = True
    scale_attention = False
    encoder_length = context_length = None  # Relative positions set no limit.

    @property
    def position_buckets(self) -> int:
        return self.buckets


T5_DEFAULTS = {
    "vocab_size": 32128,
    "d_model": 512,
    "d_kv": 64,
    "d_ff": 2048,
    "num_layers": 6,
    "num_heads": 8,
    "relative_attention_num_buckets": 32,
    "relative_attention_max_distance": 128,
    "layer_norm_epsilon": 1e-6,
    "feed_forward_proj": "relu",
    "tie_word_embeddings": True,
    "eos_token_id": 1,
}
MT5_DEFAULTS = T5_DEFAULTS | {
    "vocab_size": 250112,
    "d_ff": 1024,
    "num_layers": 8,
    "num_heads": 6,
    "feed_forward_proj": "gated-gelu",
}
ALIASES = {
    "hidden_size": "d_model",
    "num_attention_heads": "num_heads",
    "num_hidden_layers": "num_layers",
    "head_dim": "d_kv",
}
RENAMES = {
    "/relpos_bias": "/layers_0/self_attention/relative_attention_bias",
    "/(en|de)coder_norm": "/final_layer_norm",
    r"/layers_(\d+)": r"/block.\1.layer",
    "/pre_(self_)?attention_layer_norm": "/0/layer_norm",
    "/pre_cross_attention_layer_norm": "/1/layer_norm",
    "/(self_)?attention/": "/0/SelfAttention/",
    "/encoder_decoder_attention/": "/1/EncDecAttention/",
    "^(encoder.*)/(pre_mlp|mlp)": r"\1/1/\2",
    "^(decoder.*)/(pre_mlp|mlp)": r"\1/2/\2",
    "pre_mlp_layer_norm": "layer_norm",
    "mlp": "DenseReluDense",
    **{f"/{name}$": f"/{name[0]}" for name in ("query", "key", "value", "out")},
}
EMBEDDINGS = ("shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
UNUSED_BIAS = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"


def layout(settings: dict[str, Any], tensors: Tensors) -> CheckpointLayout:
    is_mt5 = settings["model_type"] == "mt5"
    feed_forward = settings["feed_forward_proj"]
    # "gated-gelu" means the tanh form, and a plain "gelu" the exact function.
    implied = "gelu_new" if feed_forward == "gated-gelu" else feed_forward.removeprefix("gated-")
    key = (
        "dense_act_fn" if settings.get("dense_act_fn", implied) != implied else "feed_forward_proj"
    )
    claims_tied = settings["tie_word_embeddings"] is not False
    embeddings = pretrained.find_embeddings(tensors, claims_tied, EMBEDDINGS[0], EMBEDDINGS[1:])
    config = T5Config(
        vocab_size=settings["vocab_size"],
        width=settings["d_model"],
        heads=settings["num_heads"],
        head_size=settings["d_kv"],
        mlp_width=settings["d_ff"],
        encoder_layers=settings["num_layers"],
        decoder_layers=settings.get("num_decoder_layers") or settings["num_layers"],
        activation=pretrained.activation(key, settings.get("dense_act_fn", implied)),
        gated=settings.get("is_gated_act", feed_forward.startswith("gated")),
        tied=embeddings.tied,
        scale_logits=not is_mt5 and settings.get("scale_decoder_outputs", claims_tied),
        buckets=settings["relative_attention_num_buckets"],
        max_distance=settings["relative_attention_max_distance"],
        epsilon=settings["layer_norm_epsilon"],
        start_token=pretrained.start_token(settings) or 0,
        encoder_embedding=embeddings.encoder_differs,
    )
    sources = pretrained.tensor_sources(config, embeddings, "", RENAMES)
    for table in (f"encoder/{RELATIVE_TABLE}", f"decoder/{RELATIVE_TABLE}"):
        sources[table] = sources[table]._replace(transposed=True)
    return CheckpointLayout(config, sources, {*EMBEDDINGS, UNUSED_BIAS, OUTPUT})


FAMILY = Family(
    T5Config, {"t5": T5_DEFAULTS, "mt5": MT5_DEFAULTS}, layout, EMBEDDINGS, aliases=ALIASES
)
