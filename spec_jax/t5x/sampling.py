"""T5X's `temperature_sample`, with the same arguments and results, on the speculative loop."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from spec_jax.core import loop
from spec_jax.core.logits_processors import ForcedTokens
from spec_jax.core.protocols import LogitsProcessor, Settings, Tokens
from spec_jax.core.sampling import Sampler
from spec_jax.drafters.guess_source import policy_of
from spec_jax.drafters.records import Load
from spec_jax.drafters.shaping import with_shape
from spec_jax.errors import DecodingError, InputError

MIN_TEMPERATURE = 1e-4  # At or below this, T5X takes the argmax.
NO_TOKEN = -1


class Decodes(NamedTuple):
    """The best of each input's decodes comes last."""

    tokens: Int[Array, "batch decodes length"]
    scores: Float[Array, "batch decodes"]
    counts: dict[str, Array]  # Each [batch, decodes].


class CallbackState(NamedTuple):
    """The fields of T5X's SamplingLoopState that exist for a place inside a block."""

    cur_index: Int[Array, " batch"]
    sequences: Int[Array, "batch length"]
    cur_token: Int[Array, "batch 1"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LogitCallback:
    prefixes: Int[Array, "batch length"]
    function: Callable[[Array, CallbackState], Array] = dataclasses.field(metadata={"static": True})

    def __call__(self, logits: Array, text: Tokens, generated: Array) -> Array:
        ahead = jnp.pad(self.prefixes, ((0, 0), (0, 2)))  # T5X's buffer is two tokens longer.
        so_far = text.window(jnp.zeros_like(generated), ahead.shape[1])
        sequences = jnp.where(jnp.arange(ahead.shape[1]) <= generated[:, None], so_far, ahead)
        return self.function(logits, CallbackState(generated, sequences, text.window(generated, 1)))


def refuse_unsupported(arguments: dict[str, Any]) -> None:
    if names := [name for name, value in arguments.items() if value is not None]:
        raise InputError(f"speculative decoding cannot honour {names[0]}; unbind it")


def marked(tokens: Array, status: Array, lengths: Array) -> Array:
    """The tokens, with `NO_TOKEN` all through a row for which the target gave NaN.

    A jitted program can raise only through a host callback, which needs a CPU device and keeps the
    program out of the compilation cache. So `check_predictions` raises instead, on the host. An
    empty row is T5X's padding, and is not marked.
    """
    broken = (status == loop.Status.NOT_FINITE) & (lengths > 0)
    return jnp.where(jnp.expand_dims(broken, range(1, tokens.ndim)), NO_TOKEN, tokens)


def round_counts(output: Any) -> dict[str, Array]:
    """How speculation went in each row of either loop's output. T5X reports these in `aux`."""
    accepted = (output.sources == loop.Source.DRAFT).sum(1)
    return {"rounds": output.rounds, "drafted": output.drafted, "accepted": accepted}


def check_predictions(results: Any) -> None:
    """Raises if any array of ids in this pytree was `marked`."""
    for leaf in map(np.asarray, jax.tree.leaves(results)):
        if leaf.ndim and leaf.dtype.kind == "i" and (leaf == NO_TOKEN).any():
            raise DecodingError("the target gave NaN or infinite logits; check its weights")


def temperature_sample(
    parts: loop.Parts,
    encoder_tokens: Int[Array, "batch input"],
    prefixes: Int[Array, "batch length"],
    eos_id: int,
    decode_rng: Array | None = None,
    num_decodes: int = 1,
    temperature: Any = 1.0,
    topk: Any = 1,
    topp: Any = 0.0,
    max_decode_steps: Any = None,
    max_decode_steps_hard_limit: int | None = None,
    rescale_log_probs: bool = True,
    logit_callback_fn: Callable[..., Array] | None = None,
    **unsupported: Any,
) -> Decodes:
    """`prefixes` are decoder inputs: after the start token, those that are not 0 are forced."""
    refuse_unsupported(unsupported)
    if np.ndim(temperature):
        raise InputError("speculative decoding takes one temperature for the whole batch")
    if np.isscalar(topk) and np.isscalar(topp) and topk and topp:
        raise InputError("at most one of topk and topp may be set; with topp, bind topk = 0")
    batch, length = prefixes.shape
    if isinstance(max_decode_steps, int) and max_decode_steps > length:
        raise InputError(f"max_decode_steps is above the targets' length, {length}")

    ids, prefixes = (
        jnp.repeat(x.astype(jnp.int32), num_decodes, 0) for x in (encoder_tokens, prefixes)
    )
    limit = jnp.full(len(ids), length)
    if max_decode_steps is not None:
        steps = jnp.minimum(max_decode_steps, max_decode_steps_hard_limit or length)
        limit = jnp.minimum(limit, (prefixes != 0).sum(1) + steps)
    forced = jnp.pad(prefixes[:, 1:], ((0, 0), (0, 1)))
    controls: list[LogitsProcessor] = [ForcedTokens(jnp.where(forced == 0, -1, forced))]
    if logit_callback_fn is not None:
        controls.insert(0, LogitCallback(prefixes, logit_callback_fn))
    with jax.ensure_compile_time_eval():  # Numbers that gin has bound stay known.
        greedy = (temperature <= MIN_TEMPERATURE) | (topk == 1)
        sampler = Sampler(jnp.where(greedy, 0.0, temperature), topk, jnp.where(topp > 0, topp, 1.0))
    policy = policy_of(parts.target, parts.drafter)
    # One program runs the whole generation, so nothing can adapt its shape.
    shape = policy.usual_shape(Load(len(ids), len(ids), deterministic=parts.verifier.coupled))
    fixed = policy.traits.static_loops
    parts = parts._replace(drafter=with_shape(parts.drafter, shape, fixed))
    if fixed and not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(sampler)):
        sampler = sampler.specialized()
    settings = Settings(
        max_new_tokens=limit,
        end_tokens=jnp.array([eos_id]),
        sampler=sampler,
        key=decode_rng,  # The loop folds in the row, which includes the decode's number.
        controls=tuple(controls),
        rescale_logprobs=rescale_log_probs,
        fixed_length=fixed,
    )
    prompts = Tokens(ids, (ids > 0).sum(1))
    output = loop.decode(parts, prompts, settings, length)
    tokens = marked(output.tokens, output.status, prompts.lengths)

    scores = output.logprobs.sum(1).reshape(batch, num_decodes)
    order = jnp.argsort(scores, axis=1)

    def ranked(values: Array) -> Array:
        grouped = values.reshape(batch, num_decodes, *values.shape[1:])
        return grouped[jnp.arange(batch)[:, None], order]

    counts = {"tokens": output.lengths} | round_counts(output)
    return Decodes(ranked(tokens), jnp.sort(scores, axis=1), jax.tree.map(ranked, counts))
