"""The config that the decoder-only families in `gpt2.py` and `llama.py` share."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, Self

from spec_jax.hardware.backend import Activation
from spec_jax.models.positions import Llama3Scaling
from spec_jax.models.pretrained import OUTPUT, Tensors
from spec_jax.models.transformer import TransformerConfig

# Older versions of transformers saved these beside the weights.
BUFFERS = re.compile(r"\.(attn\.(masked_)?bias|rotary_emb\.inv_freq)$")


@dataclasses.dataclass(frozen=True)
class CausalConfig(TransformerConfig):
    """The defaults are Llama's."""

    vocab_size: int
    width: int
    heads: int
    cached_heads: int
    head_size: int
    mlp_width: int
    decoder_layers: int
    context_length: int
    activation: Activation = "silu"
    gated: bool = True
    tied: bool = False
    epsilon: float = 1e-6
    layer_norms: bool = False  # In place of RMS norms.
    rotary_theta: float | None = 10_000.0  # None: positions are learned, as in GPT-2.
    rotary_scaling: Llama3Scaling | None = None
    input_biases: bool = False  # Of queries, keys and values.
    output_bias: bool = False  # Of attention.
    mlp_biases: bool = False
    head_norms: bool = False  # As in Qwen3.

    kind = "causal"
    has_encoder = False
    can_have_head = True
    encoder_layers = 0
    encoder_length = None

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        scaling = fields.get("rotary_scaling")
        return super().from_json({**fields, "rotary_scaling": scaling and Llama3Scaling(*scaling)})

    @property
    def key_value_heads(self) -> int:
        return self.cached_heads

    @property
    def split_sizes(self) -> dict[str, int]:
        return {"heads": self.heads, "cached_heads": self.cached_heads, "mlp_width": self.mlp_width}

    def has_bias(self, matrix: str) -> bool:
        if matrix in ("query", "key", "value"):
            return self.input_biases
        return self.output_bias if matrix == "out" else self.mlp_biases


def unused_tensors(tensors: Tensors) -> set[str]:
    """A tied model's copy of its embedding, and any old buffers."""
    return {OUTPUT, *filter(BUFFERS.search, tensors)}
