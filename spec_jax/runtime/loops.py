"""The program that runs a batch's rounds. Its two cases are sampling and beam search."""

import abc
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, UInt32

from spec_jax.core import beams, loop
from spec_jax.core.beam_rules import BeamRules, EarlyStopping, T5xRules, TransformersRules
from spec_jax.core.loop import Status
from spec_jax.core.protocols import LogitsProcessor, Settings, Tokens
from spec_jax.core.trees import gather
from spec_jax.drafters.known_text import KnownTextState, WithKnownText
from spec_jax.drafters.records import DraftShape
from spec_jax.drafters.shaping import with_shape
from spec_jax.hardware.mesh import put
from spec_jax.limits import MAX_TOP_LOGPROBS
from spec_jax.runtime.engine import Engine
from spec_jax.runtime.features import Features
from spec_jax.runtime.options import LENGTH_PENALTIES
from spec_jax.runtime.programs import Program
from spec_jax.runtime.requests import PADDING, Beams, Hypothesis, Request, Update
from spec_jax.runtime.row_programs import StateShape, by_row
from spec_jax.runtime.row_settings import known_text_for, settings_for
from spec_jax.runtime.shapes import BeamKind

RANDOM_BITS = "threefry2x32"  # Named, so that a seed's text does not depend on JAX's settings.
EARLY_STOPPING = {
    False: EarlyStopping.HEURISTIC,
    True: EarlyStopping.AT_ONCE,
    "never": EarlyStopping.NEVER,
}


class RowInputs(NamedTuple):
    """The requests as arrays. They stay the same until one joins the batch or leaves it."""

    settings: Settings
    running: Bool[Array, " batch"]
    seeds: UInt32[Array, "batch 2"]
    sample_ids: UInt32[Array, " batch"]
    start_tokens: Int[Array, " batch"]  # -1 where it is the model's own.
    extra: WithKnownText | BeamRules | None  # What only one of the two loops takes.

    def started(self, text: Tokens) -> Tokens:
        """With the rows' own start tokens. A new row's only token is not in the cache yet."""
        first = jnp.where(self.start_tokens < 0, text.ids[:, 0], self.start_tokens)
        return text._replace(ids=text.ids.at[:, 0].set(first))


@dataclasses.dataclass(frozen=True)
class Loop(Program):
    """Runs some rounds on the rows that are running, and returns the state and an output.

    It takes the state, `RowInputs`, and the `rounds` and `min_running` of `loop.advance`.
    """

    state: StateShape
    draft: DraftShape
    features: Features

    @staticmethod
    def of(
        state: StateShape, draft: DraftShape, features: Features, kind: BeamKind | None
    ) -> "Loop":
        if kind is None:
            return SamplingLoop(state, draft, features)
        return BeamLoop(state, draft, features, kind.rules)

    def inputs(
        self,
        engine: Engine,
        rows: Sequence[Request],
        end_tokens: Sequence[int],
        logits_fn: LogitsProcessor | None,
    ) -> RowInputs:
        """`rows` has `PADDING` where a row is free."""
        settings = settings_for(engine, self.features, self.state, rows, end_tokens, logits_fn)
        settings, extra = jax.tree.map(
            lambda leaf: put(np.array(leaf), engine.mesh), (settings, self._extra(engine, rows))
        )
        running = np.array([row is not PADDING for row in rows])
        seeds = np.array([divmod(row.options.seed or 0, 2**32) for row in rows], np.uint32)
        sample_ids = np.array([row.sample_id for row in rows], np.uint32)
        starts = np.array([-1 if x.start_token is None else x.start_token for x in rows], np.int32)
        placed = [by_row(each, engine) for each in (running, seeds, sample_ids, starts)]
        return RowInputs._make([settings, *placed, extra])

    def arguments(self, engine: Engine) -> tuple[Any, ...]:
        logits_fn = code.with_blank_data() if (code := self.features.logits_fn) else None
        inputs = self.inputs(engine, [PADDING] * self.state.rows, (), logits_fn)
        return self.state.abstract(engine), inputs, np.int32(1), np.int32(1)

    def donates(self, engine: Engine) -> bool:
        return True

    @abc.abstractmethod
    def update(self, handle: int, request: Request, output: Any, row: int) -> Update:
        """What one row has gained, from an output that has been fetched to the host."""

    @abc.abstractmethod
    def _extra(self, engine: Engine, rows: Sequence[Request]) -> WithKnownText | BeamRules | None:
        """For `RowInputs`."""

    def __str__(self) -> str:
        uses = [
            f"{self.draft.guesses} guesses a round" * bool(self.draft.steps),
            str(self.features),
        ]
        listed = ", ".join(filter(None, uses))
        return f"decoding {self.state}" + f" ({listed})" * bool(listed)


@dataclasses.dataclass(frozen=True)
class SamplingLoop(Loop):
    """`loop.advance`, for greedy rows too. Its output holds only the new tokens."""

    def function(self, engine: Engine) -> Callable[..., tuple[loop.State, loop.Output]]:
        static_loops, most_rounds = engine.traits.static_loops, engine.most_rounds

        def advance(
            parts: Any, state: loop.State, inputs: RowInputs, rounds: Array, min_running: Array
        ) -> tuple[loop.State, loop.Output]:
            parts = self.state.parts.apply(parts)
            drafter = with_shape(parts.drafter, self.draft, static_loops)
            parts = parts._replace(drafter=drafter) if drafter.gamma else loop.Parts(parts.target)
            before, state = state.output, self._opened(state, inputs)
            if isinstance(known := inputs.extra, WithKnownText):
                parts = parts._replace(drafter=known.replace(drafter=parts.drafter))
                state = state._replace(
                    draft_state=KnownTextState(state.draft_state, before.lengths)
                )
            state = loop.advance(parts, state, inputs.settings, rounds, min_running)
            if known:
                state = state._replace(draft_state=state.draft_state.drafter)

            after, capacity = state.output, self.state.capacity
            most_tokens = min(most_rounds * (parts.drafter.gamma + 1), capacity)
            places = (before.lengths[:, None] + jnp.arange(most_tokens)).clip(max=capacity - 1)
            gained = jax.tree.map(lambda x: gather(x, places) if x.ndim > 1 else x, after)
            state = state._replace(keys=None, output=after._replace(likeliest=None, rejected=None))
            return state, gained._replace(lengths=after.lengths - before.lengths)

        return advance

    def update(self, handle: int, request: Request, output: loop.Output, row: int) -> Update:
        new, status = slice(output.lengths[row]), Status(int(output.status[row]))
        lists = (x[row, new].tolist() for x in (output.tokens, output.logprobs, output.sources))
        tokens, logprobs, sources = lists
        counts = int(output.rounds[row]), int(output.drafted[row])
        top = []
        if (count := request.options.top_logprobs) and output.likeliest:
            places = (each[row, new, :count].tolist() for each in output.likeliest)
            top = [
                {token: value for token, value in zip(*place, strict=True) if value > -math.inf}
                for place in zip(*places, strict=True)
            ]
        rejected = () if output.rejected is None else output.rejected[row, new].tolist()
        update = Update(handle, tokens, logprobs, sources, status, *counts, None, top, rejected)
        return update._replace(alternatives=int(np.asarray(output.alternatives)[row]))

    def _opened(self, state: loop.State, inputs: RowInputs) -> loop.State:
        """With the parts that last only for one call, so that any loop can carry on a state."""
        # The keys are made here and not by the prefill, so that samples can share that.
        keys = jax.random.wrap_key_data(inputs.seeds, impl=RANDOM_BITS)
        keys = jax.vmap(jax.random.fold_in)(keys, inputs.sample_ids)
        output = state.output
        output = output._replace(
            status=jnp.where(inputs.running, output.status, Status.LENGTH.value)
        )
        if self.features.top_logprobs:
            entries = jnp.zeros((*output.tokens.shape, MAX_TOP_LOGPROBS), jnp.int32)
            output = output._replace(likeliest=loop.Likeliest(entries, entries.astype(jnp.float32)))
        if self.features.rejected:
            output = output._replace(rejected=jnp.zeros_like(output.tokens))
        return state._replace(text=inputs.started(state.text), keys=keys, output=output)

    def _extra(self, engine: Engine, rows: Sequence[Request]) -> WithKnownText | None:
        return known_text_for(engine, self.features, self.state, rows)


@dataclasses.dataclass(frozen=True)
class BeamLoop(Loop):
    """`beams.advance`. Each row holds one request's whole search."""

    rules: str

    def function(self, engine: Engine) -> Callable[..., tuple[beams.BeamState, beams.BeamOutput]]:
        def advance(
            parts: Any, state: beams.BeamState, inputs: RowInputs, rounds: Array, min_running: Array
        ) -> tuple[beams.BeamState, beams.BeamOutput]:
            parts = self.state.parts.apply(parts)._replace(rules=inputs.extra)
            status = jnp.where(inputs.running, state.search.status, Status.LENGTH.value)
            search = state.search._replace(status=status)
            state = state._replace(text=inputs.started(state.text), search=search)
            state = beams.advance(parts, state, inputs.settings, rounds, min_running)
            return state, beams.output_of(state)

        return advance

    def update(self, handle: int, request: Request, output: beams.BeamOutput, row: int) -> Update:
        """Tokens come only with the last update."""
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

    def _extra(self, engine: Engine, rows: Sequence[Request]) -> BeamRules:
        count, default = self.state.parts.beams, LENGTH_PENALTIES[self.rules]
        given = (row.options.length_penalty for row in rows)
        penalties = np.array([default if each is None else each for each in given], np.float32)
        if self.rules == "t5x":
            wanted = [getattr(row.options, "num_return_sequences", 0) for row in rows]
            return T5xRules(count, penalties, wanted=np.array(wanted, np.int32))
        stopping = np.array([EARLY_STOPPING[row.options.early_stopping] for row in rows], np.int32)
        prefixes = np.array([len(row.prefix) for row in rows], np.int32)
        return TransformersRules(count, penalties, stopping, prefixes)
