"""`load`: from names to a Decoder."""

import dataclasses
import math
import os
from typing import Any

import jax

from spec_jax.checkpoints.checkpoint import Checkpoint, load_model
from spec_jax.checkpoints.huggingface import open_huggingface, read_settings
from spec_jax.checkpoints.repository import Repository
from spec_jax.core.loop import NoDraft, Parts
from spec_jax.core.protocols import Drafter, Verifier
from spec_jax.core.verifiers import CoupledVerifier, TokenVerifier
from spec_jax.drafters.chain import Chain
from spec_jax.drafters.model import ModelGuesser
from spec_jax.errors import InputError
from spec_jax.hardware import host
from spec_jax.hardware.choice import choose_placement, parse_dtype
from spec_jax.hardware.costs import SMALL_MODEL_OVERHEAD, block_costs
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
    tokenizer: Name | None = None,
    dtype: Any = "auto",
    draft_dtype: Any = "auto",
    gamma: int | str = "auto",
    verifier: str = "token",
    kernel: bool = True,
) -> Decoder:
    """Loads a target and, to speed it up, a draft.

    Args:
        target: A hub name or a folder. Its output is what you get.
        draft: A smaller model with the same tokenizer, a drafter object, or None to decode plainly.
        tokenizer: A hub name, folder or file. By default the target's own.
        dtype: How the target's weights are held: "float32", "bfloat16" or "int8". With "auto" a
            CPU keeps their values exactly, and an accelerator uses bfloat16.
        draft_dtype: The same for the draft, whose precision cannot change the output's law.
            With "auto" a CPU uses int8.
        gamma: The tokens drafted in a round, or "auto" for as many as are likely to pay.
        verifier: The rule for sampling: "token" or "coupled".
        kernel: False keeps a CPU to plain XLA.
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
        model = load_model(self.draft, placement)
        if not isinstance(self.gamma, str):
            return Chain(ModelGuesser(model), int(self.gamma))
        draft_step = _step_bytes(self.draft, model) / _step_bytes(self.target, target)
        costs = block_costs(placement.backend, _weight_bytes(self.target, target))
        cost = SMALL_MODEL_OVERHEAD * draft_step + costs.extra_row
        return Chain.paced(ModelGuesser(model), costs.widest - 1, cost)


def _weight_bytes(checkpoint: Checkpoint, model: LinenModel) -> float:
    """The bytes of a weight, on average."""
    count = sum(map(math.prod, checkpoint.config.parameter_shapes().values()))
    return float(sum(leaf.nbytes for leaf in jax.tree.leaves(model.params)) / count)


def _step_bytes(checkpoint: Checkpoint, model: LinenModel) -> float:
    return checkpoint.config.step_parameters * _weight_bytes(checkpoint, model)


def prepare(
    target: Name,
    draft: Name | Drafter | None = None,
    *,
    tokenizer: Name | None = None,
    dtype: Any = "auto",
    draft_dtype: Any = "auto",
    gamma: int | str = "auto",
    verifier: str = "token",
    kernel: bool = True,
) -> Prepared:
    """Checks `load`'s arguments. What small files can settle comes before gigabytes are fetched."""
    check_gamma(gamma)
    if not isinstance(verifier, str) or verifier not in VERIFIERS:
        raise InputError(f"unknown verifier {verifier!r}; use one of {', '.join(VERIFIERS)}")
    for each in (dtype, draft_dtype):
        parse_dtype(each)
    if isinstance(draft, Drafter) and (gamma, draft_dtype) != ("auto", "auto"):
        raise InputError("a drafter object has its own gamma and dtype; leave those arguments out")

    repository = Repository(target)
    read_settings(repository)
    vocabulary = find_tokenizer(target if tokenizer is None else tokenizer)
    if vocabulary is None:
        raise InputError(
            f"{tokenizer or target} has neither tokenizer.json nor spiece.model; "
            "say where the tokenizer is with `tokenizer`"
        )
    small = draft if draft is None or isinstance(draft, Drafter) else _open_draft(draft, vocabulary)
    large = open_huggingface(repository)
    _check_fit(large, vocabulary)
    encoder = PromptEncoder(vocabulary, large.config.vocab_size)
    return Prepared(large, small, encoder, dtype, draft_dtype, gamma, VERIFIERS[verifier], kernel)


def _open_draft(name: Name, vocabulary: Tokenizer) -> Checkpoint:
    repository = Repository(name)
    own = find_tokenizer(name)
    if own is not None and (difference := first_difference(vocabulary, own)):
        raise InputError(
            f"the draft {name} does not share the target's vocabulary ({difference}); "
            "choose a draft with the same tokenizer"
        )
    checkpoint = open_huggingface(repository)
    _check_fit(checkpoint, own or vocabulary, snugly=own is None)
    return checkpoint


def _check_fit(checkpoint: Checkpoint, tokenizer: Tokenizer, snugly: bool = False) -> None:
    """`snugly` is for when sizes are all there is to compare: models pad by less than 1,024."""
    needed, size = max(tokenizer.vocabulary()) + 1, checkpoint.config.vocab_size
    if size < needed or (snugly and size >= needed + 1024):
        raise InputError(
            f"{checkpoint.name} has a vocabulary of {size} ids and the tokenizer one of {needed}; "
            "use models and a tokenizer that belong together"
        )
