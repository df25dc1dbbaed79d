"""What the rest of the package knows about a model of any family. See docs/families.md."""

import abc
import dataclasses
import functools
import math
import re
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import flax.linen as nn

from spec_jax.hardware.backend import Backend

# Cross-attention's keys and values are projected once, when the prompt is read.
STEP_MATRIX = re.compile(r"decoder/(?!.*encoder_decoder_attention/(key|value)/).*/kernel")
Shapes = dict[str, tuple[int, ...]]


class Config(abc.ABC):
    """The architecture of a model. A subclass is a frozen dataclass.

    Trained drafts store a subclass's fields, and stored runs hash those that differ from their
    defaults. So a field keeps its name and its default, and a new field needs a default.

    Attributes:
        kind: The subclass's name in a trained draft's files.
        has_encoder: Whether an encoder reads the prompt. The decoder's text then begins with the
            subclass's field `start_token`. Otherwise it begins with the prompt.
        takes_audio: Whether the encoder reads audio instead. The decoder's text then begins with
            the prompt, and the module is as in `models/whisper.py`.
        can_have_head: Whether a draft head can be made of its layers. The module is then a
            `transformer.Transformer`.
        encoder_length: The most tokens that the encoder can read. None if there is no limit, or
            no encoder.
        context_length: The most tokens in the decoder's text, which is that beginning and the
            output. None if there is no limit.
        vocab_size: The length of the logits.
        width: The size of a token's hidden state.
        heads: The number of attention heads in a layer.
        head_size: The size of each head.
        mlp_width: The size of an MLP's hidden layer.
        decoder_layers: The number of layers in the decoder.
        gated: Whether an MLP's hidden layer is the product of two projections.
        tied: Whether the logits come through the embedding table.
    """

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]
    takes_audio: ClassVar[bool] = False
    can_have_head: ClassVar[bool] = False
    # These have no values here, because a subclass's field would take the value as its default.
    kind: ClassVar[str]
    has_encoder: ClassVar[bool]
    encoder_length: int | None
    context_length: int | None
    vocab_size: int
    width: int
    heads: int
    head_size: int
    mlp_width: int
    decoder_layers: int
    gated: bool
    tied: bool

    @abc.abstractmethod
    def parameter_shapes(self) -> Shapes:
        """The shape of every parameter, by its path in the module's tree, joined with "/"."""

    @abc.abstractmethod
    def module(self, backend: Backend, differentiable: bool = False) -> nn.Module:
        """The Linen module, which has the methods of `core.protocols.Model`.

        Args:
            backend: It does the arithmetic. The module keeps it as `backend`, and this config as
                `config`.
            differentiable: Whether gradients will be taken, which rules out a loop of unknown
                length.
        """

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        """Rebuilds a config from the fields in a trained draft, whose lists are now tuples."""
        return cls(**fields)

    @property
    def position_buckets(self) -> int:
        """The size of attention's table of relative position biases, or 0 if it has none."""
        return 0

    @property
    def key_value_heads(self) -> int:
        """The heads in a cache. Where they are fewer than `heads`, neighbours share one."""
        return self.heads

    @property
    def split_sizes(self) -> dict[str, int]:
        """The dimensions that a mesh shares out."""
        return {"heads": self.heads, "mlp_width": self.mlp_width}

    def cached_numbers(self, prompt: int, output: int) -> int:
        """How many numbers a step reads from the cache, after a prompt and an output this long."""
        return 2 * self.decoder_layers * self.key_value_heads * self.head_size * (prompt + output)

    @functools.cached_property
    def step_parameters(self) -> int:
        """How many weights one decoding step multiplies by."""
        shapes = self.parameter_shapes().items()
        matrices = sum(math.prod(shape) for name, shape in shapes if STEP_MATRIX.fullmatch(name))
        return matrices + self.tied * self.vocab_size * self.width

    @functools.cached_property
    def prompt_parameters(self) -> int:
        """How many weights each token of a prompt is multiplied by. It gets no logits."""
        if not self.has_encoder:
            return self.step_parameters - self.vocab_size * self.width
        shapes = self.parameter_shapes()
        matrices = (name for name in shapes if name.endswith("/kernel"))
        return sum(math.prod(shapes[name]) for name in matrices if not STEP_MATRIX.fullmatch(name))
