"""The config and the tensor names that the families in `bart.py` and `whisper.py` share.

They have absolute positions, layer norms and biases, as the original transformer does.
"""

import dataclasses
from typing import Any

from spec_jax.hardware.backend import Activation
from spec_jax.models import pretrained
from spec_jax.models.transformer import TransformerConfig


@dataclasses.dataclass(frozen=True)
class Seq2SeqConfig(TransformerConfig):
    vocab_size: int
    width: int
    heads: int
    mlp_width: int
    encoder_layers: int
    decoder_layers: int
    encoder_length: int
    context_length: int
    activation: Activation
    start_token: int
    tied: bool = True
    norm_first: bool = True
    embedding_norm: bool = False
    scale_embedding: bool = False
    position_offset: int = 0
    unplaced_token: int = -1
    key_bias: bool = True
    logits_bias: bool = False

    has_encoder = layer_norms = True
    gated = False
    epsilon = 1e-5

    @property
    def head_size(self) -> int:  # type: ignore[override]
        return self.width // self.heads

    def has_bias(self, matrix: str) -> bool:
        return matrix != "key" or self.key_bias

    def self_attention_name(self, stack: str) -> str:
        return "self_attention"

    def norm_name(self, sublayer: str) -> str:
        return f"{sublayer}_norm"


ALIASES = {
    "num_attention_heads": "encoder_attention_heads",
    "hidden_size": "d_model",
    "num_hidden_layers": "encoder_layers",
}
RENAMES = {
    "^conv": "encoder/conv",
    "position_embedder": "embed_positions",
    "embedding_norm": "layernorm_embedding",
    "/..coder_norm": "/layer_norm",
    "layers_": "layers.",
    "self_attention": "self_attn",
    "encoder_decoder_attention": "encoder_attn",
    "attn_norm": "attn_layer_norm",
    "mlp_norm": "final_layer_norm",
    **{f"/{name}$": f"/{name[0]}_proj" for name in ("query", "key", "value")},
    "/out$": "/out_proj",
    "mlp/wi": "fc1",
    "mlp/wo": "fc2",
}


def size_defaults(width: int, depth: int, heads: int) -> dict[str, int]:
    """Entries of a config.json whose two stacks are alike."""
    own = {"layers": depth, "attention_heads": heads, "ffn_dim": 4 * width}
    both = {f"{stack}_{key}": own[key] for stack in ("encoder", "decoder") for key in own}
    return both | {"d_model": width}


def shared_fields(settings: dict[str, Any]) -> dict[str, Any]:
    """The fields of a `Seq2SeqConfig` that every family's config.json gives in the same way."""
    heads, mlp_width = settings["decoder_attention_heads"], settings["decoder_ffn_dim"]
    pretrained.require(settings, {"encoder_attention_heads": heads, "encoder_ffn_dim": mlp_width})
    return {
        **{key: settings[key] for key in ("vocab_size", "encoder_layers", "decoder_layers")},
        "width": settings["d_model"],
        "heads": heads,
        "mlp_width": mlp_width,
        "activation": pretrained.activation("activation_function", settings["activation_function"]),
        "start_token": pretrained.start_token(settings) or 0,
    }
