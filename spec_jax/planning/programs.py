"""The programs that a question's models would run, compiled for its slice."""

import functools
from collections.abc import Callable
from typing import Any

from spec_jax.core.beam_rules import TransformersRules
from spec_jax.core.loop import Parts
from spec_jax.core.sampling import Sampler
from spec_jax.drafters.guess_source import GuessSource
from spec_jax.drafters.model import READ_WIDTH
from spec_jax.drafters.policy import Load
from spec_jax.drafters.shaping import with_shape
from spec_jax.hardware.choice import accelerator_placement
from spec_jax.hardware.mesh import make_mesh
from spec_jax.loading.rules import choose_verifier
from spec_jax.models.config import Config
from spec_jax.models.linen import LinenModel
from spec_jax.models.synthetic import abstract_model, on_host
from spec_jax.planning.compiler import GREEDY, Compiler
from spec_jax.planning.devices import absent_devices
from spec_jax.planning.question import Question
from spec_jax.runtime.engine import Engine
from spec_jax.runtime.parts_variants import parts_for
from spec_jax.runtime.shapes import BeamKind, Shape

USUAL_GAMMA = 7


class Programs:
    def __init__(self, question: Question, target: Config) -> None:
        data, model = question.mesh_shape
        self._question, share = question, question.share(target, draft=False)
        self._mesh = make_mesh({"data": data, "model": model}, absent_devices(question.hardware))
        assert self._mesh is not None
        beams = BeamKind(question.num_beams, "transformers") if question.forest else None
        self._shape = Shape(data * share.rows, share.prompt, question.capacity, beams)
        self._compiler = Compiler(self._mesh, *self._shape[:3], question.num_beams)
        self._config, self._target = target, self._model(target, draft=False)
        self.target_cycles: Callable[[int], int] = functools.cache(
            functools.partial(self._compiler.cycles, self._target)
        )

    def draft_cycles(self, draft: Config) -> int:
        width = forest.width if (forest := self._question.forest) else READ_WIDTH
        return self._compiler.cycles(self._model(draft, draft=True), width)

    def round_cycles(self, draft: Config, gamma: int, tree: int | None = None) -> int:
        return self._compiler.round_cycles(self._parts(draft, gamma, tree))

    def generation(self, draft: Config, sampler: Sampler = GREEDY) -> Any:
        gamma, tree = self._question.gamma, self._question.tree
        if gamma == "auto" and not tree and self._question.hardware.chip.card:
            gamma = USUAL_GAMMA  # Steps are counted in their loop, and a single one has none.
        return self._compiler.generation(self._parts(draft, gamma, tree), sampler)

    @functools.cached_property
    def plain_generation(self) -> Any:
        """With no draft, and a block of one token."""
        engine = Engine(Parts(self._target), self._mesh, bitwise=False)
        return self._compiler.generation(self._for_shape(engine))

    def _parts(self, draft: Config, gamma: int | str, tree: int | None) -> Any:
        if forest := self._question.forest:
            gamma, tree = forest.steps, forest.nodes
        target = on_host(self._target, self._question.target_share(self._config, draft).offloaded)
        drafter = GuessSource(self._model(draft, draft=True)).drafter(target, gamma, tree)
        rule = choose_verifier(self._question.verifier, for_tree=tree is not None)
        return self._for_shape(Engine(Parts(target, drafter, rule), self._mesh))

    def _for_shape(self, engine: Engine) -> Any:
        parts, beams = parts_for(engine, self._shape), self._question.num_beams
        if beams > 1:
            return parts._replace(rules=TransformersRules(beams))
        shape = engine.policy.usual_shape(Load(self._shape.rows, self._shape.rows))
        return parts._replace(drafter=with_shape(parts.drafter, shape, static_loops=True))

    def _model(self, config: Config, draft: bool) -> LinenModel:
        dtype = self._question.draft_dtype if draft else self._question.dtype
        chip = self._question.hardware.chip
        placement = accelerator_placement(dtype, draft=draft, mesh=self._mesh, device=chip)
        return abstract_model(config, placement)
