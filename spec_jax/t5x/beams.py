"""T5X's `beam_search`, with the same arguments and results, on the speculative loop."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from spec_jax.core import beams, loop
from spec_jax.core.beam_rules import T5xRules
from spec_jax.core.protocols import Settings, Tokens
from spec_jax.drafters.guess_source import policy_of
from spec_jax.drafters.shaping import forest_with_shape
from spec_jax.errors import InputError
from spec_jax.limits import MAX_BEAMS, check_whole_number
from spec_jax.t5x.sampling import Decodes, marked, refuse_unsupported, round_counts

NO_SCORE = -1e7  # T5X's, for a place that holds no hypothesis.


def beam_search(
    parts: loop.Parts,
    encoder_tokens: Int[Array, "batch input"],
    prefixes: Int[Array, "batch length"],
    eos_id: int,
    num_decodes: int = 4,
    alpha: float = 0.6,
    max_decode_len: int | None = None,
    max_decode_step: int = -1,
    min_log_prob: float = NO_SCORE,
    decode_rng: Array | None = None,
    **unsupported: Any,
) -> Decodes:
    """Each row gets what T5X gives it in a batch of one.

    `prefixes` are decoder inputs: after the start token, those that are not 0 are forced.
    """
    refuse_unsupported(unsupported)
    check_whole_number("num_decodes", num_decodes, 1, MAX_BEAMS)
    if alpha < 0:
        raise InputError("with a negative alpha T5X stops before its first step; use 0 or more")
    (batch, width), ids = prefixes.shape, encoder_tokens.astype(jnp.int32)
    length = width if max_decode_len is None else max_decode_len
    # Past the last column, T5X reads that column again.
    forced = prefixes[:, jnp.minimum(jnp.arange(1, length + 1), width - 1)].astype(jnp.int32)
    rules = T5xRules(num_decodes, alpha, min_log_prob, length, jnp.where(forced == 0, -1, forced))
    policy = policy_of(parts.target, parts.drafter)  # Nothing can be timed while T5X traces.
    forest = forest_with_shape(parts.drafter, policy.forest(num_decodes, batch))
    limit = min(length, max_decode_step) if max_decode_step > 0 else length
    settings = Settings(limit, jnp.array([eos_id]), fixed_length=policy.traits.static_loops)
    prompts = Tokens(ids, (ids > 0).sum(1))
    output = beams.beam_search(
        beams.BeamParts(parts.target, rules, forest), prompts, settings, length
    )

    found = jax.tree.map(lambda best_first: best_first[:, ::-1], output.hypotheses)
    tokens = jnp.where(found.present[..., None], found.tokens, 0)
    counts = jax.tree.map(lambda x: jnp.repeat(x[:, None], num_decodes, 1), round_counts(output))
    return Decodes(
        marked(tokens, output.status, prompts.lengths),
        jnp.where(found.present, found.scores, NO_SCORE),
        {"tokens": jnp.where(found.present, found.lengths, 0)} | counts,
    )
