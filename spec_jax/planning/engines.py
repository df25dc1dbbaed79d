"""What `load` would make for a question, with shapes for weights, and what it would guess."""

from typing import Any, NamedTuple

from jax.sharding import AbstractMesh, Mesh

from spec_jax.core.loop import Parts
from spec_jax.drafters.guess_source import GuessSource
from spec_jax.drafters.records import Acceptance, DraftShape, Load
from spec_jax.hardware.choice import accelerator_placement
from spec_jax.hardware.mesh import AXES
from spec_jax.loading.rules import choose_verifier
from spec_jax.models.config import Config
from spec_jax.models.linen import LinenModel
from spec_jax.models.synthetic import abstract_model, for_platform, on_host
from spec_jax.planning.question import Question
from spec_jax.runtime.engine import Engine
from spec_jax.runtime.parts_variants import is_bitwise

MANY_GUESSES = 1e12  # After so many, the rate that the policy first assumes counts for nothing.


class Round(NamedTuple):
    """What a round does for each row."""

    draft: DraftShape
    block: int  # The tokens in a pass of the target. All are computed, whether used or not.
    passes: int = 1  # With `bitwise`, a wide tree takes several.


def chosen_round(question: Question, target: Config, draft: Config) -> Round:
    """The one that the runtime's policy settles on, at the chip's rates and the question's α."""
    mesh: Any = AbstractMesh(question.mesh_shape, AXES)
    engine, rows = abstract_engine(question, target, draft, mesh), question.rows
    seen = Acceptance(question.alpha * MANY_GUESSES, MANY_GUESSES)
    shape = engine.policy.choose(Load(rows, rows, question.num_beams), seen).shape
    tokens, width = question.num_beams + shape.guesses, engine.traits.widest_block
    if question.num_beams == 1 and is_bitwise(engine, rows):
        return Round(shape, width, -(-tokens // width))
    return Round(shape, tokens)


def abstract_engine(question: Question, target: Config, draft: Config, mesh: Mesh) -> Engine:
    share = question.target_share(target, draft)
    large = on_host(model_on(question, target, mesh, draft=False), share.offloaded)
    rates = question.hardware.chip.rates(share.storage)
    source = GuessSource(model_on(question, draft, mesh, draft=True))
    drafter = source.drafter(large, question.gamma, question.tree, rates)
    rule = choose_verifier(question.verifier, for_tree=question.tree is not None)
    return Engine(Parts(large, drafter, rule), mesh, rates=rates)


def model_on(question: Question, config: Config, mesh: Mesh, draft: bool) -> LinenModel:
    dtype, chip = question.draft_dtype if draft else question.dtype, question.hardware.chip
    placement = accelerator_placement(dtype, draft=draft, mesh=mesh, device=chip)
    if isinstance(mesh, AbstractMesh):  # It has no devices to tell the platform by.
        placement = for_platform(placement, chip.platform)
    return abstract_model(config, placement)
