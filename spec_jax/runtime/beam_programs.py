"""What a batch of beam searches runs on the device, in place of `row_programs`' own two."""

import logging
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from spec_jax.core import beams
from spec_jax.core.beam_rules import BeamRules, EarlyStopping, T5xRules, TransformersRules
from spec_jax.core.loop import Status
from spec_jax.core.protocols import Settings
from spec_jax.runtime.options import LENGTH_PENALTIES
from spec_jax.runtime.requests import Beams, Hypothesis, Request, Update
from spec_jax.runtime.shapes import BeamKind

log = logging.getLogger(__name__)

EARLY_STOPPING = {
    False: EarlyStopping.HEURISTIC,
    True: EarlyStopping.AT_ONCE,
    "never": EarlyStopping.NEVER,
}


def rules_of(kind: BeamKind, rows: Sequence[Request]) -> BeamRules:
    """With each row's own options."""
    given = (row.options.length_penalty for row in rows)
    default = LENGTH_PENALTIES[kind.rules]
    penalties = np.array([default if each is None else each for each in given], np.float32)
    if kind.rules == "t5x":
        wanted = [getattr(row.options, "num_return_sequences", 0) for row in rows]
        return T5xRules(kind.beams, penalties, wanted=np.array(wanted, np.int32))
    stopping = np.array([EARLY_STOPPING[row.options.early_stopping] for row in rows], np.int32)
    return TransformersRules(
        kind.beams, penalties, stopping, np.array([len(row.prefix) for row in rows], np.int32)
    )


def advance(
    parts: beams.BeamParts,
    state: beams.BeamState,
    settings: Settings,
    seeds: Array,
    sample_ids: Array,
    running: Bool[Array, " batch"],
    sizes: object,
    rounds: Array,
    min_running: Array,
) -> tuple[beams.BeamState, beams.BeamOutput]:
    """`beams.advance` on the `running` rows. It takes what `row_programs.advance` takes."""
    log.info(
        "Compiling for a batch of %d, with %d beams and %d guesses a pass",
        *(len(running), parts.rules.beams, parts.drafter.size if parts.drafter else 0),
    )
    status = jnp.where(running, state.search.status, Status.LENGTH.value)
    state = state._replace(search=state.search._replace(status=status))
    state = beams.advance(parts, state, settings, rounds, min_running)
    return state, beams.output_of(state)


def update_of(handle: int, output: beams.BeamOutput, row: int, top_logprobs: int) -> Update:
    """From the second result of `advance`, on the host. Tokens come only with the last update."""
    own: Any = jax.tree.map(lambda rows: rows[row], output)
    status, counts = Status(int(own.status)), (int(own.rounds), int(own.drafted))
    if status in (Status.RUNNING, Status.NOT_FINITE):
        return Update(handle, [], [], [], status, *counts)
    hypotheses = [
        Hypothesis(tokens[:length].tolist(), logprobs[:length].tolist(), float(score))
        for tokens, logprobs, length, score in zip(*own.hypotheses, strict=True)
        if score > -np.inf
    ]
    (tokens, logprobs, _), sources = hypotheses[0], own.sources[: own.steps].tolist()
    found = Beams(hypotheses, sources)
    return Update(handle, tokens, logprobs, sources[: len(tokens)], status, *counts, found)
