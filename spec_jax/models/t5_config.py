"""The shape of a T5 model."""

import dataclasses

from spec_jax.hardware.backend import Activation


@dataclasses.dataclass(frozen=True)
class T5Config:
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

    @property
    def context_length(self) -> None:
        """Relative positions set no limit."""

    @property
    def split_sizes(self) -> dict[str, int]:
        """The dimensions that a mesh shares out."""
        return {"heads": self.heads, "mlp_width": self.mlp_width}

    def cached_numbers(self, prompt: int, output: int) -> int:
        """The keys and values that a decoding step reads."""
        return 2 * self.decoder_layers * self.heads * self.head_size * (prompt + output)

    @property
    def step_parameters(self) -> int:
        """The weights that one decoding step multiplies by."""
        attention = 6 * self.heads * self.head_size  # Cross-attention's keys and values are cached.
        mlp = (3 if self.gated else 2) * self.mlp_width
        return self.width * (self.decoder_layers * (attention + mlp) + self.vocab_size)

    def parameter_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every parameter, by its T5X name."""
        width, inner = self.width, self.heads * self.head_size
        attention = {f"{name}/kernel": (width, inner) for name in ("query", "key", "value")}
        attention["out/kernel"] = (inner, width)
        inputs = ("wi_0", "wi_1") if self.gated else ("wi",)
        mlp = {f"{name}/kernel": (width, self.mlp_width) for name in inputs}
        mlp["wo/kernel"] = (self.mlp_width, width)
        encoder = [("attention", "attention", attention), ("mlp", "mlp", mlp)]
        decoder = [
            ("self_attention", "self_attention", attention),
            ("cross_attention", "encoder_decoder_attention", attention),
            ("mlp", "mlp", mlp),
        ]

        shapes: dict[str, tuple[int, ...]] = {"token_embedder/embedding": (self.vocab_size, width)}
        for stack, layers, parts in [
            ("encoder", self.encoder_layers, encoder),
            ("decoder", self.decoder_layers, decoder),
        ]:
            for layer in (f"{stack}/layers_{index}" for index in range(layers)):
                owner = layer if self.bias_per_layer else stack
                shapes[f"{owner}/relpos_bias/rel_embedding"] = (self.heads, self.buckets)
                for norm, part, kernels in parts:
                    shapes[f"{layer}/pre_{norm}_layer_norm/scale"] = (width,)
                    shapes |= {f"{layer}/{part}/{name}": shape for name, shape in kernels.items()}
            shapes[f"{stack}/{stack}_norm/scale"] = (width,)
        if self.encoder_embedding:
            shapes["encoder_embedder/embedding"] = (self.vocab_size, width)
        if not self.tied:
            shapes["decoder/logits_dense/kernel"] = (width, self.vocab_size)
        return shapes
