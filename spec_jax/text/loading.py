"""`load`: from names to a Decoder."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from spec_jax.checkpoints.checkpoint import Checkpoint, load_model
from spec_jax.checkpoints.formats import is_t5x, locate
from spec_jax.core.loop import NoDraft, Parts
from spec_jax.core.protocols import Drafter, Verifier
from spec_jax.core.verifiers import CoupledVerifier, TokenVerifier
from spec_jax.drafters.pacing import model_drafter
from spec_jax.errors import InputError
from spec_jax.hardware import host
from spec_jax.hardware.choice import choose_placement, parse_dtype
from spec_jax.limits import check_gamma
from spec_jax.models.linen import LinenModel
from spec_jax.text.decoder import Decoder
from spec_jax.text.engine import Engine
from spec_jax.text.prompts import PromptEncoder
from spec_jax.text.tokenizer import Tokenizer, find_tokenizer, first_difference

Name = str | os.PathLike[str]

VERIFIERS: dict[str, Verifier] = {"token": TokenVerifier(), "coupled": CoupledVerifier()}


def load(
    target: Name,
    draft: Name | Drafter | None = None,
    *,
    tokenizer: Name | Tokenizer | None = None,
    dtype: Any = "auto",
    draft_dtype: Any = "auto",
    gamma: int | str = "auto",
    verifier: str = "token",
    kernel: bool = True,
    architecture: Mapping[str, Any] | None = None,
    draft_architecture: Mapping[str, Any] | None = None,
) -> Decoder:
    """Loads a target and, to speed it up, a draft.

    Args:
        target: A hub name, a Hugging Face folder or a T5X checkpoint. Its output is what you get.
        draft: A smaller model with the same tokenizer, a drafter object, or None to decode plainly.
        tokenizer: A hub name, folder or file. By default the target's own.
        dtype: How the target's weights are held: "float32", "bfloat16" or "int8". With "auto" a
            CPU keeps their values exactly, and an accelerator uses bfloat16.
        draft_dtype: The same for the draft, whose precision cannot change the output's law.
            With "auto" a CPU uses int8.
        gamma: The tokens drafted in a round, or "auto" for as many as are likely to pay.
        verifier: The rule for sampling: "token" or "coupled".
        kernel: False keeps a CPU to plain XLA.
        architecture: Fields of `T5Config` that a checkpoint's tensors cannot tell.
        draft_architecture: The same for the draft.
    """
    return prepare(
        target,
        draft,
        tokenizer=tokenizer,
        dtype=dtype,
        draft_dtype=draft_dtype,
        gamma=gamma,
        verifier=verifier,
        kernel=kernel,
        architecture=architecture,
        draft_architecture=draft_architecture,
    ).load()


@dataclasses.dataclass(frozen=True)
class Prepared:
    """`load` up to the reading of weights, so that prompts can be checked before that wait."""

    target: Checkpoint
    draft: Checkpoint | Drafter | None
    encoder: PromptEncoder
    dtype: Any
    draft_dtype: Any
    gamma: int | str
    verifier: Verifier
    kernel: bool

    def load(self) -> Decoder:
        target = self.load_target()
        parts = Parts(target)
        if self.draft is not None:
            parts = Parts(target, self.load_drafter(target), self.verifier)
        return Decoder(Engine(parts), self.encoder.tokenizer, self.target.end_tokens)

    def load_target(self) -> LinenModel:
        host.keep_compilations()
        return load_model(self.target, choose_placement(self.dtype, kernel=self.kernel))

    def load_drafter(self, target: LinenModel) -> Drafter:
        if not isinstance(self.draft, Checkpoint):
            return self.draft or NoDraft()
        placement = choose_placement(self.draft_dtype, kernel=self.kernel, draft=True)
        return model_drafter(load_model(self.draft, placement), target, self.gamma)


def prepare(
    target: Name,
    draft: Name | Drafter | None = None,
    *,
    tokenizer: Name | Tokenizer | None = None,
    dtype: Any = "auto",
    draft_dtype: Any = "auto",
    gamma: int | str = "auto",
    verifier: str = "token",
    kernel: bool = True,
    architecture: Mapping[str, Any] | None = None,
    draft_architecture: Mapping[str, Any] | None = None,
) -> Prepared:
    """Checks `load`'s arguments. What small files can settle comes before gigabytes are fetched."""
    check_gamma(gamma)
    rule = choose_verifier(verifier)
    for each in (dtype, draft_dtype):
        parse_dtype(each)
    if isinstance(draft, Drafter) and (gamma, draft_dtype) != ("auto", "auto"):
        raise InputError("a drafter object has its own gamma and dtype; leave those arguments out")

    open_target = locate(target)
    vocabulary = _choose_tokenizer(target, tokenizer)
    small: Checkpoint | Drafter | None
    if draft is None or isinstance(draft, Drafter):
        small = draft
    else:
        small = open_draft(draft, vocabulary).override(draft_architecture)
    large = open_target().override(architecture)
    _check_fit(large, vocabulary, snugly=tokenizer is not None)
    encoder = PromptEncoder(vocabulary, large.config.vocab_size)
    return Prepared(large, small, encoder, dtype, draft_dtype, gamma, rule, kernel)


def choose_verifier(name: str) -> Verifier:
    if not isinstance(name, str) or name not in VERIFIERS:
        raise InputError(f"unknown verifier {name!r}; use one of {', '.join(VERIFIERS)}")
    return VERIFIERS[name]


def _choose_tokenizer(target: Name, tokenizer: Name | Tokenizer | None) -> Tokenizer:
    if isinstance(tokenizer, Tokenizer):
        return tokenizer
    found = _own_tokenizer(target) if tokenizer is None else find_tokenizer(tokenizer)
    if found is None:
        raise InputError(
            f"{tokenizer or target} has neither tokenizer.json nor spiece.model; say where the "
            "tokenizer is with `tokenizer` (for T5's usual one, google-t5/t5-small)"
        )
    return found


def _own_tokenizer(name: Name) -> Tokenizer | None:
    return None if is_t5x(name) else find_tokenizer(name)


def open_draft(name: Name, vocabulary: Tokenizer) -> Checkpoint:
    """The draft's checkpoint, if it goes with the target's tokenizer."""
    own = _own_tokenizer(name)
    if own is not None and (difference := first_difference(vocabulary, own)):
        raise InputError(
            f"the draft {name} does not share the target's vocabulary ({difference}); "
            "choose a draft with the same tokenizer"
        )
    checkpoint = locate(name)()
    _check_fit(checkpoint, own or vocabulary, snugly=own is None)
    return checkpoint


def _check_fit(checkpoint: Checkpoint, tokenizer: Tokenizer, snugly: bool) -> None:
    """`snugly` is for when sizes are all there is to compare: models pad by less than 1,024."""
    size = checkpoint.config.vocab_size
    if size < tokenizer.size or (snugly and size >= tokenizer.size + 1024):
        raise InputError(
            f"{checkpoint.name} has a vocabulary of {size} ids, and the tokenizer {tokenizer.name} "
            f"one of {tokenizer.size}; use models and a tokenizer that belong together"
        )
