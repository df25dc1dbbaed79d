"""Table models, and a naive decoder for them that shares no code with the loop."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from scipy import stats

from spec_jax.core import loop
from spec_jax.core.protocols import Prefill, Scores, Settings, Tokens, write_rows
from spec_jax.core.sampling import Sampler
from spec_jax.core.verifiers import TokenVerifier
from spec_jax.drafters.chain import Chain
from spec_jax.drafters.model import ModelGuesser

STATES = 101


class Table(struct.PyTreeNode):
    """Looks its logits up by a hash of all that a token sees, so any stale slot changes them."""

    logits: np.ndarray

    @property
    def vocab_size(self):
        return self.logits.shape[1]

    def prefill(self, prompts, room):
        ones = jnp.ones(len(prompts.lengths), jnp.int32)
        cache = (prompts.ids * prompts.mask).sum(1), jnp.full((len(ones), 1 + room), 3, jnp.int32)
        return Prefill(Tokens(0 * ones[:, None], ones), cache)

    def score(self, cache, block):
        seen = write_rows(cache[1], block.tokens, block.start)
        terms = (seen + 1) * (block.slot_positions**2 * 7 + 3)
        state = cache[0][:, None] + (terms[:, None] * block.mask).sum(-1)
        return Scores(jnp.asarray(self.logits)[state % STATES], (cache[0], seen))

    def keep_path(self, cache, start, path):
        kept = jnp.take_along_axis(cache[1], start[:, None] + path, 1)
        return cache[0], write_rows(cache[1], kept, start)

    def after(self, prompt, tokens):
        terms = ((token + 1) * (place**2 * 7 + 3) for place, token in enumerate([0, *tokens]))
        return self.logits[(sum(prompt) + sum(terms)) % STATES].astype(np.float64)


def table(vocab=5, seed=0):
    return Table(np.random.default_rng(seed).normal(size=(STATES, vocab)).astype(np.float32))


def near(model, noise=0.7, seed=1):
    errors = np.random.default_rng(seed).normal(size=model.logits.shape) * noise
    return Table((model.logits + errors).astype(np.float32))


def constant(*probabilities):
    with np.errstate(divide="ignore"):
        return Table(np.tile(np.log(np.float32(probabilities)), (STATES, 1)))


def speculate(target, draft, gamma, verifier=None, min_chance=0.0):
    chain = Chain(ModelGuesser(draft), gamma, min_chance)
    return loop.Parts(target, chain, verifier or TokenVerifier())


_decode = jax.jit(loop.decode, static_argnames="capacity")


def run(
    parts, prompts, limit, ends=(-1,), seed=0, sample_ids=None, capacity=32, controls=(), **sampling
):
    """Each prompt is a single id, or they are lists of one length."""
    prompts = np.array(prompts, np.int32).reshape(len(prompts), -1)
    sampler = Sampler(**{"temperature": 0.0} | sampling)
    key = seed if isinstance(seed, jax.Array) else jax.random.key(seed)
    settings = Settings(limit, np.array(ends), sampler, key, sample_ids, controls)
    output = _decode(
        parts, Tokens(prompts, np.full(len(prompts), prompts.shape[1])), settings, capacity
    )
    return jax.tree.map(np.asarray, output)


def rows(output):
    return [
        ids[:length].tolist() for ids, length in zip(output.tokens, output.lengths, strict=True)
    ]


def naive_greedy(model, prompt, limit, ends=()):
    tokens = []
    while len(tokens) < limit and not (tokens and tokens[-1] in ends):
        tokens.append(int(model.after(np.ravel(prompt), tokens).argmax()))
    return tokens


def naive_probabilities(logits, temperature=1.0, top_k=0, top_p=1.0):
    p = np.exp((logits - logits.max()) / temperature)
    if top_k:
        p = p * (p >= np.sort(p)[::-1][min(top_k, len(p)) - 1])
    p = p / p.sum()
    if top_p < 1:
        ordered = np.sort(p)[::-1]
        p = p * (p >= ordered[np.searchsorted(np.cumsum(ordered), top_p)])
    return p / p.sum()


def naive_law(model, prompt, limit, ends=(), **sampling):
    """The probability of every whole output."""

    @functools.cache
    def law(prefix):
        if len(prefix) == limit or (prefix and prefix[-1] in ends):
            return {prefix: 1.0}
        p = naive_probabilities(model.after(np.ravel(prompt), prefix), **sampling)
        return {
            whole: p[token] * chance
            for token in np.flatnonzero(p).tolist()
            for whole, chance in law((*prefix, token)).items()
        }

    return law(())


def goodness_of_fit(outputs, law):
    """The p-value of a chi-squared test; 0 if an impossible output occurs."""
    counts = dict.fromkeys(law, 0)
    for output in map(tuple, outputs):
        if output not in counts:
            return 0.0
        counts[output] += 1
    observed, expected = (
        np.array(list(counts.values())),
        np.array(list(law.values())) * len(outputs),
    )
    rare = expected < 5
    if rare.any():
        observed, expected = (np.append(x[~rare], x[rare].sum()) for x in (observed, expected))
    return stats.chisquare(observed, expected).pvalue
