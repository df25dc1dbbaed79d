"""Guesses for beam search: the draft runs a wider beam search of its own, a few steps ahead.

It starts from the target's live hypotheses with their true sums, and never takes an end token,
since a hypothesis that finishes need not be scored. A round usually ends with most of the live
hypotheses, and some of their descendants, already scored by the target. For those the search uses
the target's logits, and not the draft's.
"""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from spec_jax.core.beam_rules import Candidates
from spec_jax.core.beam_step import best_candidates, log_probs_after
from spec_jax.core.beams import BeamOutcome, BeamRound
from spec_jax.core.drafting import fit_vocabulary
from spec_jax.core.protocols import Block, Prefill, Tokens
from spec_jax.core.trees import Forest, Nodes, block_of_nodes, gather

Logits = Float[Array, "batch width vocab"]

# A step is of use only if those before it were all guessed. So a guess competes for a place in the
# forest as if its sum were lower by this much for each step of its depth.
DEPTH_PENALTY = 0.7


class ForestGuesser(Protocol):
    """Predicts what follows each node. Its cache, if it has one, is laid out as the target's is."""

    @property
    def supports_refill(self) -> bool: ...

    def spare_slots(self, beams: int, depth: int) -> int:
        """What `read_roots` writes to, from the roots' slots on."""

    def init(self, prompts: Tokens, target: Prefill, room: int, beams: int, depth: int) -> Any: ...

    def read_roots(self, state: Any, roots: Block) -> tuple[Logits, Any]: ...

    def read(self, state: Any, block: Block, roots: Array, depth: Array) -> tuple[Logits, Any]:
        """For guesses at one depth. `roots` says which live hypothesis each descends from."""

    def update(self, state: Any, kept: Block, hidden: tuple[Array, ...], parents: Array) -> Any:
        """With those fields of a `BeamOutcome`."""


class _Level(NamedTuple):
    """The draft's hypotheses at one depth."""

    sums: Float[Array, "batch width"]
    tokens: Int[Array, "batch width"]
    parents: Int[Array, "batch width"]  # As in `Forest`.
    roots: Int[Array, "batch width"]
    sees: Bool[Array, "batch width nodes"]
    outputs: Int[Array, "batch width capacity"]  # All its tokens, for the logits processors.
    scored: Int[Array, "batch width"]  # Its place among the last round's nodes, or -1.


class _State(NamedTuple):
    guesser: Any
    nodes: Nodes  # These three are from the last round's `BeamOutcome`.
    logits: Logits
    places: Int[Array, "batch beams"]


class BeamDrafter(struct.PyTreeNode):
    """A `ForestDrafter` that makes `width` guesses at each of `depth` steps, and keeps `size`."""

    guesser: ForestGuesser
    size: int = struct.field(pytree_node=False)
    width: int = struct.field(pytree_node=False)
    depth: int = struct.field(pytree_node=False)

    @property
    def supports_refill(self) -> bool:
        return self.guesser.supports_refill

    def spare_slots(self, beams: int) -> int:
        return max(beams + self.width * self.depth, self.guesser.spare_slots(beams, self.depth))

    def init(self, prompts: Tokens, target: Prefill, room: int, beams: int, vocab_size: int) -> Any:
        batch, count = len(prompts.lengths), beams + self.size
        zeros, sees = jnp.zeros((batch, count), jnp.int32), jnp.zeros((batch, count, count), bool)
        return _State(
            guesser=self.guesser.init(prompts, target, room, beams, self.depth),
            nodes=Nodes(zeros, zeros, zeros > 0, sees, zeros),
            logits=jnp.zeros((batch, count, vocab_size), jnp.float32),
            places=jnp.full((batch, beams), -1, jnp.int32),
        )

    def update(self, state: _State, outcome: BeamOutcome) -> _State:
        own = self.guesser.update(state.guesser, outcome.kept, outcome.hidden, outcome.parents)
        return _State(own, outcome.nodes, outcome.logits.astype(jnp.float32), outcome.places)

    def grow(self, state: _State, now: BeamRound) -> tuple[Forest, _State]:
        (batch, beams), live = now.roots.tokens.shape, now.search.live
        made = self.width * self.depth
        depths = jnp.append(jnp.zeros(beams, int), 1 + jnp.arange(made) // self.width)
        positions = now.roots.positions[:, :1] + depths
        places = jnp.broadcast_to(jnp.arange(beams), (batch, beams))
        sums = jnp.where(now.roots.valid, live.scores, -jnp.inf)
        sees = places[..., None] == jnp.arange(len(depths))
        roots = _Level(sums, now.roots.tokens, places, places, sees, live.tokens, state.places)
        logits, own = self.guesser.read_roots(state.guesser, now.roots)
        first = self._children(roots, logits, state, now, jnp.int32(0))

        def deepen(carry: tuple[_Level, Any], depth: Array) -> tuple[tuple[_Level, Any], _Level]:
            level, own = carry
            valid, offset = level.sums > -jnp.inf, self._first_node(beams, depth)
            block = block_of_nodes(
                now.roots, level.tokens, valid, level.roots, level.sees, positions, offset
            )
            logits, own = self.guesser.read(own, block, level.roots, depth)
            level = self._children(level, logits, state, now, depth)
            return (level, own), level

        guesses = first
        if self.depth > 1:
            (_, own), later = lax.scan(deepen, (first, own), jnp.arange(1, self.depth))
            guesses = jax.tree.map(lambda one, rest: jnp.concatenate([one, *rest], 1), first, later)
        return self._prune(guesses, beams), state._replace(guesser=own)

    def _prune(self, guesses: _Level, beams: int) -> Forest:
        """Keeps the guesses that come closest to their step's best `beams`, with their ancestors.

        So a step gets many places where its candidates are close, and few where they are not.
        """
        sums = guesses.sums.reshape(-1, self.depth, self.width)
        gaps = jnp.minimum(sums - sums[..., min(beams, self.width) - 1, None], 0)
        merits = gaps - DEPTH_PENALTY * jnp.arange(self.depth)[:, None]
        merits = jnp.where(sums > -jnp.inf, merits, -jnp.inf).reshape(guesses.sums.shape)
        # A guess is worth as much as its best descendant, and wins the tie by coming earlier.
        merits = jnp.where(guesses.sees[..., beams:], merits[..., None], -jnp.inf).max(1)
        kept = jnp.sort(lax.top_k(merits, self.size)[1])
        parents = gather(guesses.parents, kept)
        moved = beams + (kept[:, None] < parents[..., None] - beams).sum(-1, dtype=jnp.int32)
        return Forest(
            tokens=gather(guesses.tokens, kept),
            parents=jnp.where(parents < beams, parents, moved),
            valid=gather(merits, kept) > -jnp.inf,
        )

    def _first_node(self, beams: int, depth: Array) -> Array:
        return jnp.where(depth == 0, 0, beams + (depth - 1) * self.width)

    def _children(
        self, level: _Level, logits: Logits, last: _State, now: BeamRound, depth: Array
    ) -> _Level:
        lengths, beams = now.search.steps + depth, now.rules.beams
        logits = jax.vmap(fit_vocabulary, (1, None), 1)(logits, now.vocab_size)
        logits = jnp.where(level.scored[..., None] >= 0, gather(last.logits, level.scored), logits)
        sums = level.sums[..., None] + log_probs_after(
            logits, level.outputs, lengths, now.text, now.settings
        )
        ends = jnp.isin(jnp.arange(now.vocab_size), jnp.asarray(now.settings.end_tokens))
        sums = jnp.where(ends | ~jnp.isfinite(sums), -jnp.inf, sums)

        def choose(sums: Array, rules: Any, length: Array) -> Candidates:
            chosen: Candidates = rules.force(best_candidates(sums, self.width), length)
            return chosen

        sums, parents, tokens = jax.vmap(choose)(sums, now.rules, lengths + 1)
        # The search ends with the step that reaches the limit, so what that keeps is never scored.
        wanted = (level.sums[:, :1] > -jnp.inf) & (lengths + 1 < now.limit)[:, None]
        own = self._first_node(beams, depth + 1) + jnp.arange(self.width)
        newest = jnp.arange(level.outputs.shape[2]) == lengths[:, None, None]
        return _Level(
            sums=jnp.where(wanted, sums, -jnp.inf),
            tokens=tokens,
            parents=self._first_node(beams, depth) + parents,
            roots=gather(level.roots, parents),
            sees=gather(level.sees, parents) | (own[:, None] == jnp.arange(level.sees.shape[2])),
            outputs=jnp.where(newest, tokens[..., None], gather(level.outputs, parents)),
            scored=last.nodes.find(gather(level.scored, parents), tokens),
        )
