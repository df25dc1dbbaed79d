"""How a family says what transformers' config.json and tensor names mean for its models."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from spec_jax.errors import InputError
from spec_jax.hardware.backend import Activation
from spec_jax.models.config import Config

Tensors = dict[str, Callable[[], np.ndarray]]  # By PyTorch's names. Each is read when it is called.

OUTPUT = "lm_head.weight"
ACTIVATIONS: dict[str, Activation] = {
    "gelu": "exact_gelu",
    "gelu_python": "exact_gelu",
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu_new": "gelu",
    "gelu_pytorch_tanh": "gelu",
    "gelu_fast": "gelu",
}


class TensorSource(NamedTuple):
    """Where one of a model's parameters lies in a checkpoint."""

    name: str
    transposed: bool = False  # PyTorch's Linear stores [outputs, inputs], and a kernel the reverse.
    third: int | None = None  # Of the last axis, where queries, keys and values are stored as one.

    def read(self, tensors: Tensors) -> np.ndarray:
        tensor = tensors[self.name]()
        if self.third is not None:
            tensor = np.array_split(tensor, 3, axis=-1)[self.third]
        tensor = tensor.T if self.transposed else tensor
        # A convolution is a product with its inputs at neighbouring positions, laid end to end.
        return tensor.reshape(-1, tensor.shape[-1]) if tensor.ndim == 3 else tensor


class CheckpointLayout(NamedTuple):
    """The model that a checkpoint holds, and where its parameters are."""

    config: Config
    sources: dict[str, TensorSource]  # For each name in `config.parameter_shapes()`.
    unused: set[str]  # Tensors that may be left unread. Any other that is not a source is an error.
    sliding_window: int | None = None
    implied: Mapping[str, Callable[[], np.ndarray]] = {}  # Tensors that a checkpoint may leave out.


@dataclasses.dataclass(frozen=True)
class Family:
    """The models that one file under `spec_jax.models` can load.

    Attributes:
        config_class: The class of their configs.
        defaults: For each `model_type`, what transformers takes for an entry that config.json
            leaves out. It has `eos_token_id`, and any other entry that `layout` needs.
        layout: A function of config.json's entries and the checkpoint's tensors. It is also called
            with no tensors, to check a model before its weights are downloaded.
        embedding_names: Every name that transformers' model has for the token embedding, apart from
            `output_name`. An adapter may change it under any of them.
        output_name: The name of the matrix that gives the logits.
        aliases: Other names that config.json may have for an entry, each with the usual name.
        adapter_prefix: What an adapter's tensor names begin with, if a checkpoint's may omit it.
    """

    config_class: type[Config]
    defaults: Mapping[str, Mapping[str, Any]]
    layout: Callable[[dict[str, Any], Tensors], CheckpointLayout]
    embedding_names: tuple[str, ...]
    output_name: str = OUTPUT
    aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)
    adapter_prefix: str = ""

    def with_defaults(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """The entries of a config.json under their usual names, with those that it leaves out."""
        renamed = {name: settings[old] for old, name in self.aliases.items() if old in settings}
        return {**self.defaults[settings["model_type"]], **settings, **renamed}


class Embeddings(NamedTuple):
    """Which of a checkpoint's tensors embed tokens and give the logits. Several may be copies."""

    encoder: str
    decoder: str
    output: str
    tied: bool  # The output matrix is the decoder's embedding.
    encoder_differs: bool  # The encoder's embedding is not the decoder's.


def find_embeddings(
    tensors: Tensors,
    claims_tied: bool,
    shared: str,
    per_stack: Sequence[str] = (),
    output: str = OUTPUT,
) -> Embeddings:
    """Files keep a tied matrix under any of its names, so this looks for those that are there.

    Args:
        tensors: The checkpoint's.
        claims_tied: What config.json says. Newer ones always claim to be tied, so an output
            matrix that differs has the last word.
        shared: The embedding's name.
        per_stack: The names of the encoder's and the decoder's own, which come before `shared`.
        output: The output matrix's name.
    """
    copies = [shared, *per_stack, output] if claims_tied else [shared, *per_stack]
    found = next((name for name in copies if name in tensors), shared)
    encoder, decoder = [name if name in tensors else found for name in per_stack] or (found, found)
    if claims_tied and output not in tensors:
        output = found
    tied = bool(claims_tied) and not differ(tensors, output, decoder)
    return Embeddings(encoder, decoder, output, tied, differ(tensors, encoder, decoder))


def tensor_sources(
    config: Config, embeddings: Embeddings, root: str, renames: Mapping[str, str]
) -> dict[str, TensorSource]:
    """Where transformers keeps each parameter, with kernels transposed as PyTorch's Linear has it.

    Args:
        config: It lists the parameters.
        embeddings: The tensors whose names follow no rule.
        root: What the names of the other tensors begin with.
        renames: Patterns and their replacements. Applied in order, they turn the path of a
            parameter's module, such as "decoder/layers_0/mlp/wo", into transformers' name for it.
            Any "/" that is left then becomes ".".
    """
    named = {
        "token_embedder/embedding": embeddings.decoder,
        "encoder_embedder/embedding": embeddings.encoder,
        "decoder/logits_dense/kernel": embeddings.output,
    }

    def renamed(name: str) -> str:
        module, _, leaf = name.rpartition("/")
        module = module.removesuffix("_bias") if leaf == "bias" else module
        for pattern, replacement in renames.items():
            module = re.sub(pattern, replacement, module)
        return f"{root}{module.replace('/', '.')}.{'bias' if leaf == 'bias' else 'weight'}"

    return {
        name: TensorSource(named.get(name) or renamed(name), name.endswith("/kernel"))
        for name in config.parameter_shapes()
    }


def differ(tensors: Tensors, first: str, second: str) -> bool:
    """Whether both of these tensors exist, and are not copies of each other."""
    if first not in tensors or second not in tensors or tensors[first] is tensors[second]:
        return False
    return not np.array_equal(tensors[first](), tensors[second]())


def activation(key: str, name: str) -> Activation:
    """The backend's activation for transformers' `name`, which the entry `key` chose."""
    if name not in ACTIVATIONS:
        raise InputError(f"{key}={name!r} is not implemented; {', '.join(ACTIVATIONS)} are")
    return ACTIVATIONS[name]


def require(settings: dict[str, Any], fixed: dict[str, Any]) -> None:
    """Refuses a config.json that gives an entry in `fixed` any other value."""
    for key, value in fixed.items():
        if settings.get(key) not in (None, value):
            raise InputError(f"{key}={settings[key]!r} is not implemented; only {value!r} is")


def start_token(settings: Mapping[str, Any]) -> int | None:
    """The decoder's first token, if this config.json or generation_config.json names one."""
    named = (settings.get(key) for key in ("decoder_start_token_id", "bos_token_id"))
    return next((token for token in named if token is not None), None)
