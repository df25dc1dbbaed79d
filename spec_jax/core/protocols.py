"""What the loop asks of a model, a drafter and a verifier, and the arrays they exchange.

Each of the three is a pytree whose leaves are its weights. Throughout, p is the target's
distribution and q the draft's.

These protocols hold only what is required. `core.optional` has what is optional, such as
`supports_refill`.
"""

import dataclasses
import functools
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from spec_jax.core.sampling import Noise, Sampler
from spec_jax.errors import InputError


class Tokens(NamedTuple):
    """Rows of ids. What lies past a row's length means nothing, and 0 is an id like any other."""

    ids: Int[Array, "batch slots"]
    lengths: Int[Array, " batch"]

    @property
    def mask(self) -> Bool[Array, "batch slots"]:
        return jnp.arange(self.ids.shape[1]) < self.lengths[:, None]

    def window(self, start: Int[Array, " batch"], width: int) -> Int[Array, "batch width"]:
        return jnp.take_along_axis(self.ids, start[:, None] + jnp.arange(width), 1, mode="clip")

    def last(self, count: Int[Array, " batch"], width: int) -> "Tokens":
        """The last `count` ids of each row, such as those that were generated."""
        return Tokens(self.window(self.lengths - count, width), count)

    def append(self, ids: Int[Array, "batch width"], count: Int[Array, " batch"]) -> "Tokens":
        """Adds the first `count` ids of each row."""
        return Tokens(write_rows(self.ids, ids, self.lengths), self.lengths + count)

    def match_lengths(self, text: "Tokens", most: int) -> Int[Array, "batch slots"]:
        """For each slot, how many tokens before it, up to `most`, are those that `text` ends in."""
        slots = self.ids.shape[1]
        padded = jnp.pad(self.ids, ((0, 0), (most, 0)), constant_values=-1)
        unbroken, count = jnp.ones(self.ids.shape, bool), jnp.zeros_like(self.ids)
        for back in range(1, most + 1):
            same = padded[:, most - back :][:, :slots] == text.window(text.lengths - back, 1)
            unbroken &= same & (text.lengths >= back)[:, None]
            count += unbroken
        return count


def write_rows(buffer: Array, values: Array, start: Int[Array, " batch"], axis: int = 1) -> Array:
    """Writes values[b] at buffer[b, start[b]:], or along another `axis`.

    They must fit, or they land on earlier slots.
    """
    update, values = jax.lax.dynamic_update_slice_in_dim, values.astype(buffer.dtype)
    if len(buffer) == 1:  # Under `vmap` it would be a scatter, which takes a GPU several kernels.
        return update(buffer, values, start[0], axis)
    return jax.vmap(functools.partial(update, axis=axis - 1))(buffer, values, start)


class Block(NamedTuple):
    """Tokens to score in one pass. Token t goes in cache slot start + t."""

    tokens: Int[Array, "batch width"]
    start: Int[Array, " batch"]
    slot_positions: Int[Array, "batch slots"]  # A slot's own index, except in a tree.
    mask: Bool[Array, "batch width slots"]  # The slots that each token sees, its own included.
    valid: Bool[Array, "batch width"]  # A prefix. The others see nothing; their scores are unused.
    # Only with `core.bitwise`: the slots of each token and of its nearest ancestors, in that order.
    # Before the text's beginning it has the last slot, which such a token does not see.
    recent: Int[Array, "batch width recent"] | None = None

    @property
    def positions(self) -> Int[Array, "batch width"]:
        return Tokens(self.slot_positions, self.start).window(self.start, self.tokens.shape[1])

    @classmethod
    def chain(cls, tokens: Array, start: Array, count: Array, slots: int) -> "Block":
        """The first `count` tokens of each row, each seeing all that comes before it."""
        batch, width = tokens.shape
        valid = jnp.arange(width) < count[:, None]
        causal = jnp.arange(slots) <= (start[:, None] + jnp.arange(width))[..., None]
        positions = jnp.broadcast_to(jnp.arange(slots), (batch, slots))
        return cls(tokens, start, positions, causal & valid[..., None], valid)


class Prefill(NamedTuple):
    """A model's state once it has prefilled the prompts."""

    text: Tokens  # What the output continues: T5's start token, or the prompt itself.
    cache: Any  # Holds all of the text but its last token, which opens the first block.
    context_length: int = 2**30  # The longest that the text may grow.
    # The loop sets this for `Drafter.init` when the text is known to hold no output yet. A drafter
    # can then leave the code that reads earlier output out of the compiled program.
    before_output: bool = False
    draft_precomputed: Any = None  # For `Drafter.init` too: see `Precomputed`.


class Precomputed(NamedTuple):
    """What each model has already made of the prompts, such as an encoder's keys and values.

    A part that is not None is passed to that model's `prefill`, as a third argument.
    """

    target: Any = None
    draft: Any = None


class Scores(NamedTuple):
    logits: Float[Array, "batch width vocab"]
    cache: Any
    hidden: tuple[Array, ...] = ()  # After each layer. Free unless a drafter reads them.


class Model(Protocol):
    """A language model. Its cache has no cursor: blocks say where to write and what to see."""

    @property
    def vocab_size(self) -> int: ...

    def prefill(self, prompts: Tokens, room: int) -> Prefill:
        """Reads the prompts. The cache has `room` slots more than the returned text is wide."""

    def score(self, cache: Any, block: Block) -> Scores:
        """Stores the block in the cache, and gives the logits that follow each of its tokens."""

    def keep_path(
        self, cache: Any, start: Int[Array, " batch"], path: Int[Array, "batch width"]
    ) -> Any:
        """Moves slot start + path[t] to start + t. Only a target that verifies trees needs it."""


class LogitsProcessor(Protocol):
    """A pytree that edits the logits for one next token, given the text so far and how many of its
    tokens were generated. It is applied at every place of a block, and to the draft too, so the
    output is still that of plain decoding with the same processor."""

    def __call__(
        self, logits: Float[Array, "batch vocab"], text: Tokens, generated: Int[Array, " batch"]
    ) -> Float[Array, "batch vocab"]: ...


def run_processor(
    processor: LogitsProcessor, logits: Array, text: Tokens, generated: Array
) -> Array:
    edited = processor(logits, text, generated)
    if (shape := getattr(edited, "shape", None)) != logits.shape:
        raise InputError(
            f"a logits function must return the shape it is given, {logits.shape}, not {shape}"
        )
    return edited.astype(jnp.float32)


class Settings(struct.PyTreeNode):
    """How to decode: when to stop, how to sample, and what to do to the logits.

    All but `rescale_logprobs`, `fixed_length` and `score_forced` are traced, so their values can
    change without a compilation.

    Attributes:
        max_new_tokens: The token limit: a scalar, or [batch].
        end_tokens: [count] ids that end a row. -1 matches nothing.
        sampler: Temperature and filters. The default is greedy.
        key: A JAX random key, or one for each row. The default is seed 0.
        sample_ids: [batch] numbers that are folded into the key. The default is the row's index.
        controls: Logits processors, applied in order, before the sampler.
        ignore_end: Rows that go on after an end token: a scalar, or [batch].
        score_forced: Where the processors leave only one token, report the model's own
            log-probability for it, and not 0.
        rescale_logprobs: Report log-probabilities after temperature and filters, as T5X does.
        fixed_length: Make every step of the draft in every round. It suits a GPU, where a loop of
            unknown length waits for the host at each turn.
    """

    max_new_tokens: ArrayLike
    end_tokens: Int[ArrayLike, " count"]
    sampler: Sampler = dataclasses.field(default_factory=Sampler)
    key: PRNGKeyArray | None = None
    sample_ids: Int[ArrayLike, " batch"] | None = None
    controls: tuple[LogitsProcessor, ...] = ()
    rescale_logprobs: bool = struct.field(pytree_node=False, default=False)
    fixed_length: bool = struct.field(pytree_node=False, default=False)
    score_forced: bool = struct.field(pytree_node=False, default=False)
    ignore_end: Bool[ArrayLike, "*batch"] = False

    def process_logits(self, logits: Array, text: Tokens, generated: Array) -> Array:
        """Applies each of `controls`. The arguments are a `LogitsProcessor`'s."""
        for processor in self.controls:
            logits = run_processor(processor, logits, text, generated)
        return logits

    def reported(self, raw: Array, processed: Array) -> Array:
        """The logits that log-probabilities are reported from."""
        if not (self.score_forced and self.controls):
            return processed
        return jnp.where((processed != -jnp.inf).sum(-1, keepdims=True) == 1, raw, processed)

    def ends(self, tokens: Int[Array, "batch width"]) -> Bool[Array, "batch width"]:
        """Which of these tokens would end their row."""
        heeded = ~jnp.asarray(self.ignore_end)[..., None]
        return jnp.isin(tokens, jnp.asarray(self.end_tokens)) & heeded


class Round(struct.PyTreeNode):
    """What a drafter is told."""

    text: Tokens  # Everything committed so far.
    budget: Int[Array, " batch"]  # Tokens that the row may still emit; 0 once it has finished.
    settings: Settings
    noise: Noise
    vocab_size: int = struct.field(pytree_node=False)  # The target's.
    # Rows whose text is the same whatever is proposed: greedy ones, and those of the coupled rule.
    # Only for these may a draft's length depend on the other rows.
    deterministic: Bool[ArrayLike, "*batch"] = False


class Proposal(NamedTuple):
    """Guesses at what follows the committed text."""

    tokens: Int[Array, "batch gamma"]
    lengths: Int[Array, " batch"]  # How many of them are valid.
    q: Float[Array, "batch gamma vocab"]  # What each was really drawn from. Unused in a tree.
    # In a tree, the token that each follows: 0 is the last committed one, and i + 1 is guess i,
    # which must come earlier. None is a chain.
    parents: Int[Array, "batch gamma"] | None = None


class Verdict(NamedTuple):
    accepted: Int[Array, "*batch"]  # How many guesses are accepted.
    token: Int[Array, "*batch"]  # The target's own token, which follows them.
    # In a tree, the block's tokens from its root to the last accepted guess.
    path: Int[Array, "*batch width"] | None = None


class Outcome(NamedTuple):
    """What a drafter learns from a round."""

    start: Int[Array, " batch"]  # Slot of the block's first token: the last one committed before.
    proposal: Proposal
    accepted: Int[Array, " batch"]
    hidden: tuple[Array, ...]  # The target's, for that token and the accepted ones, in order.


@runtime_checkable
class Drafter(Protocol):
    """A source of proposals. It cannot change the output's distribution, provided that each token
    was drawn from its q, and that whether it counts depends only on the tokens before it."""

    @property
    def gamma(self) -> int:
        """The most tokens that it proposes in a round."""

    def init(self, prompts: Tokens, target: Prefill, room: int) -> Any:
        """Returns its state, which is any pytree.

        `target` is what `Model.prefill(prompts, room)` returned. For rows that have been decoding
        without a draft, its text and its cache also hold their output so far.
        """

    def propose(self, state: Any, now: Round) -> tuple[Proposal, Any]:
        """Guesses for each row, and the new state."""

    def update(self, state: Any, outcome: Outcome) -> Any:
        """The state once the target has judged the proposal."""


class Guess(NamedTuple):
    """A prediction of one next token."""

    logits: Float[Array, "batch vocab"]
    trust: Float[Array, " batch"]  # Scales the chance of acceptance; 0 is "I have no guess".
    # That the guess will be accepted, whichever token is drawn. By default it is judged from q.
    chance: Float[Array, " batch"] | None = None


class Guesser(Protocol):
    """Anything that predicts one next token: a small model, a table, a search of the prompt."""

    def init(self, prompts: Tokens, target: Prefill, room: int) -> Any:
        """Its state, as for a `Drafter`."""

    def guess(self, state: Any, text: Tokens, wanted: Bool[Array, " batch"]) -> tuple[Guess, Any]:
        """Predicts what follows `text`, which ends with this round's earlier guesses.

        Returns the guess and the new state. The guesses for rows that are not `wanted` are unused.
        """

    def update(self, state: Any, outcome: Outcome) -> Any:
        """The state once the target has judged this round's guesses."""


class Verifier(Protocol):
    @property
    def coupled(self) -> bool:
        """Whether the draft should draw with the target's own noise."""

    @property
    def lossy(self) -> bool:
        """Whether the output may differ from the target's own."""

    def verify(
        self,
        logits: Float[Array, "width vocab"],
        proposal: Proposal,
        sampler: Sampler,
        noise: Noise,
    ) -> Verdict:
        """Judges one row, without the batch axis. logits[i] follows token i of the block."""
