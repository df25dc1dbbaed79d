"""The programs that a question's models would run, compiled for its slice."""

import functools
from collections.abc import Callable
from typing import Any

from spec_jax.core.beam_rules import TransformersRules
from spec_jax.core.loop import Parts
from spec_jax.core.sampling import Sampler
from spec_jax.drafters.model import READ_WIDTH
from spec_jax.drafters.records import NO_DRAFT, DraftShape
from spec_jax.drafters.shaping import with_shape
from spec_jax.hardware.mesh import make_mesh
from spec_jax.models.config import Config
from spec_jax.planning.compiler import GREEDY, Compiler
from spec_jax.planning.devices import absent_devices
from spec_jax.planning.engines import abstract_engine, chosen_round, model_on
from spec_jax.planning.question import Question
from spec_jax.runtime.engine import Engine
from spec_jax.runtime.parts_variants import parts_for
from spec_jax.runtime.shapes import BeamKind, Shape


class Programs:
    """With a draft, each has the round that `chosen_round` gives."""

    def __init__(self, question: Question, target: Config) -> None:
        (data, model), beams = question.mesh_shape, question.num_beams
        mesh = make_mesh({"data": data, "model": model}, absent_devices(question.hardware))
        assert mesh is not None
        self._question, self._config, self._mesh = question, target, mesh
        kind = BeamKind(beams, "transformers") if beams > 1 else None
        prompt = question.share(target, draft=False).prompt
        self._shape = Shape(question.rows, prompt, question.capacity, kind)
        self._compiler = Compiler(mesh, *self._shape[:3], beams)
        self._target = model_on(question, target, mesh, draft=False)
        self.target_cycles: Callable[[int], int] = functools.cache(
            functools.partial(self._compiler.cycles, self._target)
        )

    def draft_cycles(self, draft: Config) -> int:
        model = model_on(self._question, draft, self._mesh, draft=True)
        return self._compiler.cycles(model, self._draft_shape(draft).width or READ_WIDTH)

    def round_cycles(self, draft: Config) -> int:
        return self._compiler.round_cycles(self.parts(draft))

    def generation(self, draft: Config, sampler: Sampler = GREEDY) -> Any:
        return self._compiler.generation(self.parts(draft), sampler)

    @functools.cached_property
    def plain_generation(self) -> Any:
        """With no draft, and a block of one token."""
        engine = Engine(Parts(self._target), self._mesh, bitwise=False)
        return self._compiler.generation(self._shaped(engine, NO_DRAFT))

    def parts(self, draft: Config) -> Any:
        """What is compiled: `Parts`, or else `BeamParts`."""
        engine = abstract_engine(self._question, self._config, draft, self._mesh)
        return self._shaped(engine, self._draft_shape(draft))

    def _draft_shape(self, draft: Config) -> DraftShape:
        return chosen_round(self._question, self._config, draft).draft

    def _shaped(self, engine: Engine, shape: DraftShape) -> Any:
        parts, beams = parts_for(engine, self._shape), self._question.num_beams
        if beams > 1:  # A forest does not go by α, so it has its shape already.
            return parts._replace(rules=TransformersRules(beams))
        if not shape.steps:
            return Parts(parts.target)
        return parts._replace(drafter=with_shape(engine.parts.drafter, shape, static_loops=True))
