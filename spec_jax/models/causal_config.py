"""The shape of a decoder-only model."""

import dataclasses

from spec_jax.hardware.backend import Activation
from spec_jax.models.rotary import Llama3Scaling


@dataclasses.dataclass(frozen=True)
class CausalConfig:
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

    @property
    def split_sizes(self) -> dict[str, int]:
        """The dimensions that a mesh shares out."""
        return {"heads": self.heads, "cached_heads": self.cached_heads, "mlp_width": self.mlp_width}

    def cached_numbers(self, prompt: int, output: int) -> int:
        """The keys and values that a decoding step reads."""
        return 2 * self.decoder_layers * self.cached_heads * self.head_size * (prompt + output)

    @property
    def step_parameters(self) -> int:
        """The weights that one decoding step multiplies by."""
        attention = 2 * (self.heads + self.cached_heads) * self.head_size
        mlp = (3 if self.gated else 2) * self.mlp_width
        return self.width * (self.decoder_layers * (attention + mlp) + self.vocab_size)

    def parameter_shapes(self) -> dict[str, tuple[int, ...]]:
        width, size = self.width, self.head_size
        inputs = ("wi_0", "wi_1") if self.gated else ("wi",)
        matrices = [
            ("attention/query", width, self.heads * size, self.input_biases),
            ("attention/key", width, self.cached_heads * size, self.input_biases),
            ("attention/value", width, self.cached_heads * size, self.input_biases),
            ("attention/out", self.heads * size, width, self.output_bias),
            *((f"mlp/{name}", width, self.mlp_width, self.mlp_biases) for name in inputs),
            ("mlp/wo", self.mlp_width, width, self.mlp_biases),
        ]
        shapes: dict[str, tuple[int, ...]] = {"token_embedder/embedding": (self.vocab_size, width)}
        norms = ["decoder/decoder_norm"]
        for layer in (f"decoder/layers_{index}" for index in range(self.decoder_layers)):
            norms += [f"{layer}/pre_attention_layer_norm", f"{layer}/pre_mlp_layer_norm"]
            for name, rows, columns, biased in matrices:
                shapes[f"{layer}/{name}/kernel"] = (rows, columns)
                if biased:
                    shapes[f"{layer}/{name}_bias/bias"] = (columns,)
            if self.head_norms:
                shapes |= {f"{layer}/attention/{n}_norm/scale": (size,) for n in ("query", "key")}
        shapes |= {f"{norm}/scale": (width,) for norm in norms}
        if self.layer_norms:
            shapes |= {f"{norm}_bias/bias": (width,) for norm in norms}
        if self.rotary_theta is None:
            shapes["decoder/position_embedder/table"] = (self.context_length, width)
        if not self.tied:
            shapes["decoder/logits_dense/kernel"] = (width, self.vocab_size)
        return shapes
