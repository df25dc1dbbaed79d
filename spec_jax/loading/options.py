"""The arguments of `load`. Its signature and docstring, its flags and its gin bindings all come
from here. Importing this does not import JAX."""

import dataclasses
import inspect
import os
import textwrap
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, ParamSpec, TypeVar

from spec_jax.declarations import Declared, descriptions, one_of
from spec_jax.errors import InputError
from spec_jax.limits import MAX_TREE, check_gamma, parse_size, whole

if TYPE_CHECKING:
    from spec_jax.core.protocols import Drafter, Model
    from spec_jax.hardware.mesh import MeshOption
    from spec_jax.text.tokenizer import Tokenizer

Name = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class LoadOptions(Declared):
    # What to say of transformers' arguments.
    FOREIGN: ClassVar = {
        "torch_dtype": "use dtype",
        "load_in_8bit": 'use dtype="int8"',
        "device_map": "use mesh for several devices, or memory_limit to offload",
        "max_memory": "use memory_limit",
        "assistant_model": "use draft",
        "trust_remote_code": "a checkpoint's code is never run, so leave it out",
    }

    target: Annotated[
        Any,
        "The model whose output you get: a hub name, a Hugging Face folder, a LoRA "
        "adapter, a T5X checkpoint or, in Python, a Model.",
    ]
    draft: Annotated[
        "Name | Model | Drafter | None",
        "A smaller model with the same tokenizer, a folder from `spec-jax train`, auto, self, "
        "lookup, lookup+MODEL, layers:N, unigram:FILE, bigram:FILE or, in Python, a Model or "
        "a Drafter. With auto, the target's smaller sibling is fetched, if one is known. With "
        "none, decoding is plain.",
    ] = None
    _: dataclasses.KW_ONLY
    tokenizer: Annotated[
        "Name | Tokenizer | Any",
        "A hub name, folder or file or, in Python, a tokenizer of transformers or tokenizers. "
        "By default the target's own.",
    ] = None
    dtype: Annotated[
        Any,
        "How the target's weights are held: float32, bfloat16 or int8. With auto, a CPU keeps "
        "their values exactly, and an accelerator uses bfloat16 if it has the units for it.",
    ] = "auto"
    draft_dtype: Annotated[
        Any,
        "The same for the draft, whose precision cannot change the output's distribution. "
        "With auto, a CPU and a TPU use int8.",
    ] = "auto"
    gamma: Annotated[
        int | str, "The draft's steps in a round, or auto for as many as will pay."
    ] = "auto"
    tree: Annotated[
        int | None, "Draft a tree of this many tokens, in place of a chain.", whole(1, MAX_TREE)
    ] = None
    verifier: Annotated[
        str,
        "The rule for sampling: token, block or coupled. With auto it is coupled, by which a "
        "seed gives one text with any draft and in any batch.",
    ] = "auto"
    lenience: Annotated[
        float | None, "LOSSY: below 1, the output is no longer the target's own."
    ] = None
    mesh: Annotated[
        "MeshOption",
        "Devices to use: a number to split the target over, or sizes as in data=2,model=2.",
    ] = None
    kernel: Annotated[bool, "Use the CPU kernel. False keeps a CPU to plain XLA."] = True
    bitwise: Annotated[
        bool | str,
        "Run the target on blocks of one width, so that its tokens and log-probabilities are "
        "the same bit for bit with any draft or none. With auto, it is on where that is free: "
        "in small batches on an accelerator. The CPU kernel does not need it.",
        one_of(True, False, "auto"),
    ] = "auto"
    architecture: Annotated[
        Mapping[str, Any] | None,
        "Fields of the target's configuration that its tensors cannot tell, as a dictionary "
        "or, in the shell, JSON.",
    ] = None
    draft_architecture: Annotated[Mapping[str, Any] | None, "The same for the draft."] = None
    revision: Annotated[str | None, "The target's branch, tag or commit on the hub."] = None
    subfolder: Annotated[str | None, "Where the target lies within its repository or folder."] = (
        None
    )
    draft_revision: Annotated[str | None, "The same for the draft."] = None
    draft_subfolder: Annotated[str | None, "The same for the draft."] = None
    memory_limit: Annotated[
        int | str | None,
        "The most memory for weights, the draft's included, as in 700MB. The rest of the "
        "target is read in every pass: from disk on a CPU, and from the host's memory on an "
        "accelerator.",
    ] = None
    prefix_cache: Annotated[
        int | str,
        "The most memory for what has been read of earlier prompts, as in 2GB, or 0. With "
        "auto, the CPU kernel has a tenth of what the weights leave, and at most 4 GiB.",
    ] = "auto"

    @property
    def has_auto_draft(self) -> bool:
        return isinstance(self.draft, str) and self.draft in ("auto", "lookup+auto")

    @property
    def limit_bytes(self) -> int | None:
        return None if self.memory_limit is None else parse_size("memory_limit", self.memory_limit)

    @property
    def cache_bytes(self) -> int | None:
        """The size of the prefix cache, or None for auto."""
        size = self.prefix_cache
        return None if size == "auto" else parse_size("prefix_cache", size)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.limit_bytes is not None and self.mesh is not None:
            raise InputError("memory_limit offloads from one device; leave it or the mesh out")
        if self.cache_bytes and self.memory_limit is not None:
            raise InputError("prefix_cache cannot go with memory_limit; leave one of the two out")
        check_gamma(self.gamma)
        if self.draft is None and (self.draft_revision or self.draft_subfolder):
            raise InputError("draft_revision and draft_subfolder need a draft")
        of_draft = self.draft_revision, self.draft_subfolder, self.draft_architecture
        if self.has_auto_draft and any(of_draft):
            raise InputError("to give its revision, subfolder or architecture, name the draft")
        if self.draft is None and self.lenience is not None:
            raise InputError(
                "the lossy lenience applies to a draft's guesses, and there is no draft"
            )


Fields = ParamSpec("Fields")
Loaded = TypeVar("Loaded")


def taking_fields_of(
    options: Callable[Fields, LoadOptions],
) -> Callable[[Callable[[LoadOptions], Loaded]], Callable[Fields, Loaded]]:
    """Turns a function of a `LoadOptions` into a function of its fields, which lists them."""

    def decorate(function: Callable[[LoadOptions], Loaded]) -> Callable[Fields, Loaded]:
        def spread(*args: Fields.args, **kwargs: Fields.kwargs) -> Loaded:
            return function(LoadOptions.from_keywords(kwargs, *args))

        indents: Any = {"initial_indent": " " * 4, "subsequent_indent": " " * 8}
        arguments = (
            textwrap.fill(f"{name}: {described.help}", 92, **indents)
            for name, described in descriptions(LoadOptions).items()
        )
        spread.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Args:", *arguments])
        spread.__module__ = function.__module__
        spread.__name__ = spread.__qualname__ = function.__name__
        parameters = [
            each.replace(annotation=each.annotation.__origin__)  # Without its description.
            for each in inspect.signature(options).parameters.values()
        ]
        spread.__signature__ = inspect.signature(function).replace(parameters=parameters)  # type: ignore[attr-defined]
        return spread

    return decorate
