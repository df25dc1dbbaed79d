"""Compiles the real programs for a mesh, from the shapes of their arguments alone."""

import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from spec_jax.core import beams, loop
from spec_jax.core.protocols import Block, Settings, Tokens
from spec_jax.core.sampling import Sampler, argmax
from spec_jax.hardware.mesh import sharding
from spec_jax.models.linen import LinenModel
from spec_jax.progress import waiting

GREEDY = Sampler(np.float32(0), np.int32(0), np.float32(1))


def estimated_cycles(compiled: Any) -> int:
    """Summed over the operations of a program that was compiled for a TPU."""
    return sum(map(int, re.findall(r'"estimated_cycles":"(\d+)"', compiled.as_text() or "")))


class Compiler:
    def __init__(self, mesh: Mesh, batch: int, prompt: int, capacity: int, beams: int = 1) -> None:
        self._mesh, self._capacity, self._beams = mesh, capacity, beams
        self._prompts = Tokens(self._rows(batch, prompt), self._rows(batch))

    @waiting("Compiling the whole generation")
    def generation(self, parts: Any, sampler: Sampler = GREEDY) -> Any:
        """Prefill and loop, as an accelerator runs them for this sampler."""
        whole: Any = beams.beam_search if isinstance(parts, beams.BeamParts) else loop.decode
        decode = jax.jit(whole, static_argnames="capacity")
        return decode.lower(parts, self._prompts, self._settings(sampler), self._capacity).compile()

    @waiting("Compiling a whole round")
    def round_cycles(self, parts: Any) -> int:
        """The estimate for a whole greedy round: drafting, verifying and bookkeeping."""
        settings, searches = self._settings(GREEDY), isinstance(parts, beams.BeamParts)

        def start(parts: Any, prompts: Tokens, settings: Settings) -> Any:
            if searches:
                return beams.start(parts, prompts, self._capacity)
            return loop.start(parts, prompts, settings, self._capacity)

        shapes = jax.eval_shape(start, parts, self._prompts, settings)
        state = jax.tree.map(lambda array: self._like(array, "data"), shapes)
        state = state._replace(cache=self._like_cache(shapes.cache, parts.target))

        def unrolled(parts: Any, state: Any, settings: Settings) -> Any:
            # The estimates count a loop's body once. Without jit, JAX writes each scan out.
            with jax.disable_jit():
                return (beams.beam_round if searches else loop.decode_round)(parts, state, settings)

        program = jax.jit(unrolled, donate_argnames="state")
        return estimated_cycles(program.lower(parts, state, settings).compile())

    @waiting("Compiling a pass")
    def cycles(self, model: LinenModel, tokens: int) -> int:
        """The compiler's estimate for one pass over a block, without exchanges between chips."""
        room, rows = self._beams * self._capacity + tokens, self._prompts.lengths
        text, cache, *_ = jax.eval_shape(lambda m, x: m.prefill(x, room), model, self._prompts)
        cache = self._like_cache(cache, model)

        def score(model: LinenModel, cache: Any, ids: Array, start: Array) -> Any:
            block = Block.chain(ids, start, jnp.full_like(start, tokens), text.ids.shape[1] + room)
            scores = model.score(cache, block)
            return scores.cache, argmax(scores.logits)

        program = jax.jit(score, donate_argnames="cache")
        compiled = program.lower(model, cache, self._rows(*rows.shape, tokens), rows).compile()
        return estimated_cycles(compiled)

    def _settings(self, sampler: Sampler) -> Any:
        limit, ends, key = (
            np.ones(self._prompts.lengths.shape, np.int32),
            np.ones(1, np.int32),
            jax.random.key(0),
        )
        settings = Settings(limit, ends, sampler.specialized(), key, fixed_length=True)
        return jax.tree.map(lambda leaf: self._like(jax.typeof(leaf)), settings)

    def _like_cache(self, cache: Any, model: Any) -> Any:
        heads = model.module.backend.model_axis
        return jax.tree.map(lambda x: self._like(x, "data", heads if x.ndim == 4 else None), cache)

    def _rows(self, *shape: int) -> Any:
        return self._like(jax.ShapeDtypeStruct(shape, jnp.int32), "data")

    def _like(self, array: Any, *axes: str | None) -> Any:
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding(self._mesh, *axes))
