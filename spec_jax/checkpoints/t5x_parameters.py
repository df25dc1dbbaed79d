"""What T5X's parameter tree says about a model, and its scanned form unstacked."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from spec_jax.errors import InputError
from spec_jax.models.t5 import T5Config

SCANNED = re.compile(r"^(encoder|decoder)/\1/")


class Origin(NamedTuple):
    """Where one of the model's parameters is in T5X's tree."""

    name: str
    layer: int | None  # Along axis 1, if the tree is scanned.
    shape: tuple[int, ...]

    def extract(self, array: Any) -> Any:
        return array if self.layer is None else array[:, self.layer].reshape(self.shape)


def describe(tensors: Mapping[str, Any]) -> tuple[T5Config, dict[str, Origin]]:
    """Infers the architecture from the tensors' shapes, and checks that it accounts for each."""
    origins = {}
    for name, tensor in tensors.items():
        if not SCANNED.match(name):
            origins[name] = Origin(name, None, tensor.shape)
            continue
        first, layers, *rest = tensor.shape
        if len(rest) == 2:  # Heads and their size have an axis each.
            fused = name.endswith("out/kernel")
            first, rest = (first * rest[0], rest[1:]) if fused else (first, [rest[0] * rest[1]])
        for layer in range(layers):
            origins[SCANNED.sub(rf"\1/layers_{layer}/", name)] = Origin(name, layer, (first, *rest))

    found = {name: origin.shape for name, origin in origins.items()}
    try:
        config = _infer(found)
    except KeyError as error:
        raise InputError(f"it lacks {error.args[0]}, so it is no T5 encoder-decoder") from None
    expected = config.parameter_shapes()
    for name in sorted(expected.keys() | found.keys()):
        if name not in expected:
            raise InputError(f"it has the parameter {name}, which T5 does not")
        if found.get(name) != expected[name]:
            actual = f"has the shape {found[name]}" if name in found else "is missing"
            raise InputError(f"{name} {actual}, where the rest implies {expected[name]}")
    return config, origins


def _infer(shapes: Mapping[str, tuple[int, ...]]) -> T5Config:
    def layers(stack: str) -> int:
        return len({name.split("/")[1] for name in shapes if name.startswith(f"{stack}/layers_")})

    first = "decoder/layers_0"
    vocab_size, width = shapes["token_embedder/embedding"]
    bias_per_layer = f"{first}/relpos_bias/rel_embedding" in shapes
    heads, buckets = shapes[f"{first if bias_per_layer else 'decoder'}/relpos_bias/rel_embedding"]
    gated, tied = f"{first}/mlp/wi_0/kernel" in shapes, "decoder/logits_dense/kernel" not in shapes
    return T5Config(
        vocab_size=vocab_size,
        width=width,
        heads=heads,
        head_size=shapes[f"{first}/self_attention/query/kernel"][1] // heads,
        mlp_width=shapes[f"{first}/mlp/wo/kernel"][0],
        encoder_layers=layers("encoder"),
        decoder_layers=layers("decoder"),
        activation="gelu" if gated else "relu",
        gated=gated,
        tied=tied,
        scale_logits=tied,
        buckets=buckets,
        bias_per_layer=bias_per_layer,
    )
