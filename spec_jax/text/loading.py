"""`load`: from names to a Decoder."""

import logging
import os
from typing import Any

from spec_jax.checkpoints.checkpoint import Checkpoint, load_model
from spec_jax.checkpoints.huggingface import open_huggingface, read_settings
from spec_jax.checkpoints.repository import Repository
from spec_jax.core.loop import Parts
from spec_jax.core.protocols import Drafter, Verifier
from spec_jax.core.verifiers import CoupledVerifier, TokenVerifier
from spec_jax.drafters.chain import Chain
from spec_jax.drafters.model import ModelGuesser
from spec_jax.errors import InputError
from spec_jax.hardware import host
from spec_jax.hardware.choice import choose_placement, parse_dtype
from spec_jax.limits import MAX_GAMMA, check_whole_number
from spec_jax.text.decoder import Decoder
from spec_jax.text.engine import Engine
from spec_jax.text.tokenizer import Tokenizer, find_tokenizer, first_difference

log = logging.getLogger(__name__)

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
    if gamma != "auto":
        check_whole_number('gamma, unless "auto",', gamma, 1, MAX_GAMMA)
    if not isinstance(verifier, str) or verifier not in VERIFIERS:
        raise InputError(f"unknown verifier {verifier!r}; use one of {', '.join(VERIFIERS)}")
    parse_dtype(dtype), parse_dtype(draft_dtype)

    # Everything that small files can settle comes before gigabytes are fetched.
    repository = Repository(target)
    read_settings(repository)
    vocabulary = find_tokenizer(target if tokenizer is None else tokenizer)
    if vocabulary is None:
        raise InputError(
            f"{tokenizer or target} has neither tokenizer.json nor spiece.model; "
            "say where the tokenizer is with `tokenizer`"
        )
    is_drafter = hasattr(draft, "propose")
    small = None if draft is None or is_drafter else _open_draft(draft, vocabulary)  # type: ignore[arg-type]
    large = open_huggingface(repository)
    _check_fit(large, vocabulary)

    host.keep_compilations()
    log.info("Loading %s", large.name)
    parts = Parts(load_model(large, choose_placement(dtype, kernel=kernel)))
    if small is not None:
        log.info("Loading %s", small.name)
        model = load_model(small, choose_placement(draft_dtype, kernel=kernel, draft=True))
        cost = small.config.step_parameters / large.config.step_parameters
        draft = Chain.paced(ModelGuesser(model), gamma, cost)
    if draft is not None:
        parts = Parts(parts.target, draft, VERIFIERS[verifier])  # type: ignore[arg-type]
    return Decoder(Engine(parts), vocabulary, large.end_tokens)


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
