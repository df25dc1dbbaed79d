"""The one decoding loop: draft, verify, commit. Everything here is pure and jittable."""

import dataclasses
import enum
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from spec_jax.core import bitwise, optional, trees
from spec_jax.core.drafting import repeat_while
from spec_jax.core.protocols import (
    Block,
    Drafter,
    Model,
    Outcome,
    Precomputed,
    Prefill,
    Proposal,
    Round,
    Scores,
    Settings,
    Tokens,
    Verdict,
    Verifier,
    write_rows,
)
from spec_jax.core.sampling import Noise, top_tokens
from spec_jax.core.verifiers import CoupledVerifier
from spec_jax.errors import InputError


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class NoDraft:
    """Plain decoding: a drafter that never proposes anything."""

    gamma = 0
    supports_refill = True

    def init(self, prompts: Tokens, target: Prefill, room: int) -> None:
        return None

    def propose(self, state: None, now: Round) -> tuple[Proposal, None]:
        batch = len(now.budget)
        q = jnp.zeros((batch, 0, now.vocab_size), jnp.float32)
        return Proposal(jnp.zeros((batch, 0), jnp.int32), jnp.zeros(batch, jnp.int32), q), None

    def update(self, state: None, outcome: Outcome) -> None:
        return None


class Parts(NamedTuple):
    """The target, the source of guesses, and the rule that judges them. With a target alone,
    this is plain decoding."""

    target: Model
    drafter: Drafter = NoDraft()
    verifier: Verifier = CoupledVerifier()

    @property
    def supports_refill(self) -> bool:
        """Whether a running batch can take new prompts; `core.optional` says what that needs."""
        return optional.supports_refill(self.target) and optional.supports_refill(self.drafter)


class Status(enum.IntEnum):
    RUNNING = 0
    STOP = 1  # An end token.
    LENGTH = 2  # max_new_tokens, or the model's context length.
    NO_ROOM = 3  # max_new_tokens was above the capacity, and the capacity was reached.
    NOT_FINITE = 4  # The target's logits were no distribution.


class Source(enum.IntEnum):
    TARGET = 0  # No guess was made here.
    DRAFT = 1  # An accepted guess.
    CORRECTED = 2  # The target's token, in place of a guess.


class Likeliest(NamedTuple):
    """The likeliest tokens at each place of the output, best first."""

    tokens: Int[Array, "batch capacity count"]
    logprobs: Float[Array, "batch capacity count"]


class Output(NamedTuple):
    """The new tokens of each row, and how they came about. Entries past a row's length are 0."""

    tokens: Int[Array, "batch capacity"]
    lengths: Int[Array, " batch"]
    logprobs: Float[Array, "batch capacity"]  # The target's, before temperature and filters.
    sources: Int[Array, "batch capacity"]  # Source
    status: Int[Array, " batch"]  # Status
    rounds: Int[Array, " batch"]
    drafted: Int[Array, " batch"]
    # These two are filled in if the state is given buffers for them.
    likeliest: Likeliest | None = None
    rejected: Int[Array, "batch capacity"] | None = None  # The guess that a token corrected.
    # The accepted guesses that were not the draft's first choice, which only a tree has.
    alternatives: Int[ArrayLike, "*batch"] = 0


class State(NamedTuple):
    text: Tokens  # The cache is valid for all of it but the last token, so rollback is a number.
    cache: Any
    draft_state: Any
    keys: Any  # A random key for each row.
    context_left: Int[Array, " batch"]  # How many tokens may follow the prompt.
    output: Output


def decode(parts: Parts, prompts: Tokens, settings: Settings, capacity: int) -> Output:
    """Decodes to the end in one `lax.while_loop`.

    Args:
        parts: The target, the drafter and the verifier.
        prompts: Ids [batch, width], padded at the end, and their lengths [batch].
        settings: The token limit, end tokens, sampler and logits processors.
        capacity: The room for each row's output. It must be static under `jax.jit`.

    Returns:
        The new tokens, [batch, capacity]. Check `status`, since a jitted loop cannot raise.
    """
    return advance(parts, start(parts, prompts, settings, capacity), settings, capacity).output


def start(
    parts: Parts,
    prompts: Tokens,
    settings: Settings,
    capacity: int,
    precomputed: Precomputed | None = None,
    most_guesses: int = 0,
) -> State:
    """Prefills the prompts, and returns the state to `advance`. The arguments are `decode`'s.

    A row whose token limit is 0 is finished from the outset. `most_guesses` leaves room in the
    cache for another drafter, with a wider block, to carry on from this state.
    """
    prompts = checked_prompts(prompts)
    batch = len(prompts.lengths)
    room = room_for(parts, capacity, most_guesses)
    prefill = prefill_target(parts.target, prompts, room, precomputed)

    key = jax.random.key(0) if settings.key is None else settings.key
    if not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):  # From `jax.random.PRNGKey`.
        key = jax.random.wrap_key_data(key)
    keys = jnp.broadcast_to(key, (batch,))
    sample_ids = jnp.arange(batch) if settings.sample_ids is None else settings.sample_ids
    counts, entries = jnp.zeros(batch, jnp.int32), jnp.zeros((batch, capacity), jnp.int32)
    context_left = prefill.context_length - prefill.text.lengths
    limit = jnp.minimum(settings.max_new_tokens, context_left)
    status = jnp.where(limit > 0, counts, Status.LENGTH.value)
    return State(
        text=Tokens(jnp.pad(prefill.text.ids, ((0, 0), (0, room))), prefill.text.lengths),
        cache=prefill.cache,
        draft_state=parts.drafter.init(prompts, prefill, room),
        keys=jax.vmap(jax.random.fold_in)(keys, jnp.asarray(sample_ids)),
        context_left=context_left,
        output=Output(
            entries,
            counts,
            entries.astype(jnp.float32),
            entries,
            status,
            counts,
            counts,
            alternatives=counts,
        ),
    )


def prefill_target(
    target: Model, prompts: Tokens, room: int, precomputed: Precomputed | None
) -> Prefill:
    """The target's prefill, as a drafter's `init` takes it."""
    targets, drafts = precomputed or Precomputed()
    prefill = optional.prefill(target, prompts, room, targets)
    return prefill._replace(before_output=True, draft_precomputed=drafts)


def checked_prompts(prompts: Tokens) -> Tokens:
    if prompts.ids.ndim != 2 or prompts.lengths.shape != prompts.ids.shape[:1]:
        shapes = f"{prompts.ids.shape} and {prompts.lengths.shape}"
        raise InputError(f"prompts need ids [batch, length] and lengths [batch], not {shapes}")
    return Tokens(jnp.asarray(prompts.ids, jnp.int32), jnp.asarray(prompts.lengths, jnp.int32))


def room_for(parts: Parts, capacity: int, most_guesses: int = 0) -> int:
    """The slots that must follow a prompt: the output's, and a block for a full row to write."""
    return capacity + bitwise.spare_slots(parts.target, max(parts.drafter.gamma, most_guesses))


@jax.named_scope("rounds")  # Profiles and `planning.hlo` find the loop by this name.
def advance(
    parts: Parts, state: State, settings: Settings, rounds: ArrayLike, min_running: ArrayLike = 1
) -> State:
    """Runs some rounds, and returns the new state.

    Args:
        parts: The target, the drafter and the verifier.
        state: From `start`, or from an earlier call.
        settings: As for `decode`.
        rounds: The most rounds to run. It may be traced.
        min_running: Stop sooner, once fewer rows than this are unfinished.
    """

    def unfinished(state: State) -> Array:
        return (state.output.status == Status.RUNNING).sum() >= min_running

    return repeat_while(lambda s: decode_round(parts, s, settings), state, rounds, unfinished)


def decode_round(parts: Parts, state: State, settings: Settings) -> State:
    """Algorithm 1 of Leviathan et al."""
    now = describe_round(parts, state, settings)
    proposal, draft_state, cache = optional.propose_in_cache(  # Runs draft_scan.
        parts.drafter, state.draft_state, now, state.cache
    )
    verdict, scores = verify_step(parts.target, parts.verifier, cache, now, proposal)
    width = optional.block_width(parts.target)
    text, output = commit(now, state.output, proposal, verdict, scores.logits, width)
    outcome = Outcome(now.text.lengths - 1, proposal, verdict.accepted, scores.hidden)
    draft_state = parts.drafter.update(draft_state, outcome)
    return state._replace(text=text, cache=scores.cache, draft_state=draft_state, output=output)


def verify_step(
    target: Model, verifier: Verifier, cache: Any, now: Round, proposal: Proposal
) -> tuple[Verdict, Scores]:
    """Scores the last committed token and every guess in one pass, and judges the guesses.

    Args:
        target: The model whose output is wanted.
        verifier: The rule that accepts or rejects guesses.
        cache: The target's, valid for all of `now.text` but its last token.
        now: The committed text, the settings and this round's random keys.
        proposal: Guesses [batch, gamma], with the distributions that they were drawn from.

    Returns:
        How many guesses each row accepts, with the token that follows them; and the target's
        processed logits [batch, gamma + 1, vocab], with its new cache.
    """
    start, slots = now.text.lengths - 1, now.text.ids.shape[1]
    nodes = trees.Nodes.of_proposal(proposal, root=now.text.window(start, 1))
    count = jnp.where(now.budget > 0, proposal.lengths + 1, 0)
    block = Block.chain(nodes.tokens, start, count, slots)
    if proposal.parents is not None:
        root = Block.chain(nodes.tokens[:, :1], start, count, slots)
        block = nodes._replace(valid=block.valid).block(root)
    scores = bitwise.score(target, cache, block)

    def process(logits: Array, path: Array, depth: Array) -> Array:
        text = now.text.append(jnp.take_along_axis(nodes.tokens, path[:, 1:], 1), depth)
        generated = now.noise.generated + depth
        return now.settings.process_logits(logits.astype(jnp.float32), text, generated)

    logits = jax.vmap(process, 1, 1)(scores.logits, nodes.paths, nodes.depths)
    sampler = now.settings.sampler
    sampler_axes = jax.tree.map(lambda field: 0 if jnp.ndim(field) else None, sampler)
    judge = jax.vmap(verifier.verify, (0, 0, sampler_axes, 0))
    verdict = judge(logits, bitwise.without_deep_guesses(target, proposal), sampler, now.noise)
    scores = scores._replace(logits=now.settings.reported(scores.logits, logits))
    return verdict, trees.straighten(target, scores, start, verdict)


def commit(
    now: Round,
    output: Output,
    proposal: Proposal,
    verdict: Verdict,
    logits: Array,
    block_width: int | None = None,
) -> tuple[Tokens, Output]:
    """Appends the accepted guesses and the target's token, up to an end token or the limit."""
    slots, accepted = jnp.arange(logits.shape[1]), verdict.accepted[:, None]
    chain = trees.judged_chain(proposal, verdict)
    guesses = jnp.pad(chain.tokens, ((0, 0), (0, 1)))
    tokens = jnp.where(slots < accepted, guesses, verdict.token[:, None])
    ends = now.settings.ends(tokens)
    earlier_ends = jnp.cumsum(ends, 1) - ends
    kept = (slots <= accepted) & (slots < now.budget[:, None]) & (earlier_ends == 0)
    count = kept.sum(1, dtype=jnp.int32)

    totals = _log_totals(logits, kept, now.settings, block_width)
    logprobs = _logprobs(logits, totals, tokens, now.settings, block_width)
    own = jnp.where(accepted < chain.lengths[:, None], Source.CORRECTED.value, Source.TARGET.value)
    sources = jnp.where(slots < accepted, Source.DRAFT.value, own)

    def record(buffer: Array, values: Array) -> Array:
        spacious = jnp.pad(buffer, [(0, 0), (0, len(slots)), (0, 0)][: buffer.ndim])
        values = jnp.where(kept if values.ndim == 2 else kept[..., None], values, 0)
        return write_rows(spacious, values, output.lengths)[:, : -len(slots)]

    if (likeliest := output.likeliest) is not None:
        best, their_logits = top_tokens(logits, likeliest.tokens.shape[2])
        likeliest = Likeliest(*map(record, likeliest, (best, their_logits - totals[..., None])))
    running, lengths = now.budget > 0, output.lengths + count
    endings = {
        Status.NOT_FINITE: (kept & ~jnp.isfinite(logprobs)).any(1),
        Status.STOP: (kept & ends).any(1),
        Status.LENGTH: lengths >= now.settings.max_new_tokens,
        Status.NO_ROOM: count == now.budget,
    }
    status = jnp.select(list(endings.values()), [jnp.int32(ending) for ending in endings])
    return now.text.append(tokens, count), Output(
        tokens=record(output.tokens, tokens),
        lengths=lengths,
        logprobs=record(output.logprobs, logprobs),
        sources=record(output.sources, sources),
        status=jnp.where(running, status, output.status),
        rounds=output.rounds + running,
        drafted=output.drafted + jnp.where(running, proposal.lengths, 0),
        likeliest=likeliest,
        rejected=None if output.rejected is None else record(output.rejected, guesses),
        alternatives=output.alternatives + trees.count_alternatives(proposal, verdict, count),
    )


def _log_totals(logits: Array, kept: Array, settings: Settings, block_width: int | None) -> Array:
    log_total = functools.partial(jax.nn.logsumexp, axis=-1)
    if block_width is None and not settings.fixed_length:  # On a CPU the loop costs nothing.
        return bitwise.one_at_a_time(log_total, logits, kept)
    return bitwise.in_blocks(log_total, logits, block_width)


def _logprobs(
    logits: Array, totals: Array, tokens: Array, settings: Settings, block_width: int | None
) -> Array:
    def of_tokens(values: Array) -> Array:
        return jnp.take_along_axis(values, tokens[..., None], -1)[..., 0]

    own = of_tokens(logits) - totals
    if not settings.rescale_logprobs:
        return own
    sampler = settings.sampler
    certain = own - own  # A greedy choice has log-probability 0, but a NaN must still show.

    def rescaled() -> Array:
        log_probs = bitwise.in_blocks(sampler.log_probs, logits, block_width)
        return jnp.where(sampler.greedy[..., None], certain, of_tokens(log_probs))

    return sampler.branch(rescaled, lambda: certain)


def describe_round(parts: Parts, state: State, settings: Settings) -> Round:
    """What the drafter is told about the next round."""
    output, verifier = state.output, parts.verifier
    wanted = jnp.minimum(jnp.asarray(settings.max_new_tokens, jnp.int32), state.context_left)
    settings = settings.replace(max_new_tokens=wanted)
    limit = jnp.minimum(wanted, output.tokens.shape[1])
    budget = jnp.where(output.status == Status.RUNNING, limit - output.lengths, 0)
    noise = Noise(state.keys, output.rounds, output.lengths, verifier.coupled)
    deterministic = (settings.sampler.greedy | verifier.coupled) & (not verifier.lossy)
    return Round(state.text, budget, settings, noise, parts.target.vocab_size, deterministic)
