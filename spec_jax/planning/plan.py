"""Will it fit, and what will it gain?"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from spec_jax.drafters import theory
from spec_jax.drafters.records import DraftShape
from spec_jax.hardware.mesh import check_split
from spec_jax.models.assembly import check_same_kind
from spec_jax.models.config import Config
from spec_jax.planning.chips import KERNEL_SECONDS
from spec_jax.planning.devices import can_compile
from spec_jax.planning.engines import chosen_round
from spec_jax.planning.hlo import Program
from spec_jax.planning.programs import Programs
from spec_jax.planning.question import Question

FORMAT_VERSION = 2


def make_plan(
    question: Question,
    name: str,
    target: Config,
    drafts: Mapping[str, Config],
    compile_: bool = True,
) -> dict[str, Any]:
    """The report, ready for JSON. Without the chip's compiler it comes from the roofline alone."""
    question = question.with_default_mesh(target)
    check_split(question.mesh_shape[1], name, target.split_sizes)
    for draft in drafts.values():
        check_same_kind(draft, target)
    compiling = compile_ and can_compile(question.hardware.chip)
    programs = Programs(question, target) if compiling else None
    return {
        "format_version": FORMAT_VERSION,
        "target": name,
        "question": dataclasses.asdict(question),
        "compiled": compiling,
        "capacity_bytes": question.hardware.chip.memory,
        "drafts": [
            {"draft": key} | _estimate(question, target, config, programs)
            for key, config in drafts.items()
        ],
    }


def _estimate(
    question: Question, target: Config, draft: Config, programs: Programs | None
) -> dict[str, Any]:
    chip = question.hardware.chip
    large, small = question.target_share(target, draft), question.share(draft, draft=True)
    shape, block, blocks = chosen_round(question, target, draft)
    passes = {
        "draft step": small.work(shape.width or 1, chip),
        "plain step": large.work(question.num_beams, chip),
        "verification": {key: blocks * each for key, each in large.work(block, chip).items()},
    }
    memory: dict[str, Any] = {
        "weights": large.weight_bytes + small.weight_bytes,
        "temporaries": large.cache_bytes + small.cache_bytes,
    }
    compiled = False
    if programs is not None and sum(memory.values()) <= chip.memory:
        try:
            generation = programs.generation(draft)
        except RuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            memory["temporaries"] = None
        else:
            compiled, sizes = True, generation.memory_analysis()
            memory["weights"] = sizes.argument_size_in_bytes
            memory["temporaries"] = sizes.temp_size_in_bytes + sizes.generated_code_size_in_bytes
            if chip.card:
                _count_kernels(passes, generation, programs.plain_generation)
    # Only a TPU's compiler counts cycles, and those leave out fetching from the host.
    counted = programs if compiled and not chip.card and not large.offloaded else None
    if counted:
        passes["draft step"]["cycles"] = counted.draft_cycles(draft)
        passes["plain step"]["cycles"] = counted.target_cycles(question.num_beams)
        passes["verification"]["cycles"] = blocks * counted.target_cycles(block)

    guess, step, check = (
        each["cycles"] if counted else estimated_seconds(each) for each in passes.values()
    )
    step = min(step, check)  # A plain step could always be done as a block, so it costs no more.
    # Cycles give only ratios, so the times come from the plain step's roofline.
    step_seconds = estimated_seconds(passes["plain step"]) if counted else step
    cost = (counted.round_cycles(draft) if counted else shape.steps * guess + check) / step
    tokens = _tokens_per_round(question, shape)
    fits = None not in memory.values() and sum(memory.values()) <= chip.memory
    facts = {"compiled": compiled, "fits": fits, "memory_bytes": memory, "passes": passes}
    if large.offloaded:
        facts["host_bytes"] = question.share(target, draft=False).weight_bytes - large.weight_bytes
    return facts | {
        "c": guess / step,
        "verification_cost": check / step,
        "gamma": shape.steps,
        "tree": shape.nodes or None,
        "tokens_per_round": tokens,
        "round_cost": cost,
        "speedup": tokens / cost,
        "seconds_per_token": step_seconds * cost / tokens,
        "tokens_per_second": question.batch_size * tokens / (step_seconds * cost),
        "plain_tokens_per_second": question.batch_size / step_seconds,
    }


def estimated_seconds(work: Mapping[str, float]) -> float:
    """Of one of a plan's passes: its roofline, and the start of each kernel that was counted."""
    return work["seconds"] + KERNEL_SECONDS * work.get("kernels", 0)


def _count_kernels(passes: dict[str, Any], generation: Any, plain: Any) -> None:
    """The verification is given all that a round launches outside the draft's steps."""
    step, rest = Program(generation.as_text()).kernel_counts()
    passes["draft step"]["kernels"], passes["verification"]["kernels"] = step, rest
    passes["plain step"]["kernels"] = Program(plain.as_text()).kernel_counts()[1]


def _tokens_per_round(question: Question, shape: DraftShape) -> float:
    if question.num_beams > 1:  # Its rate was counted for a real pair, so α plays no part.
        return theory.forest_steps_per_round(shape.nodes, shape.steps, question.num_beams)
    if shape.nodes:
        return theory.tree_tokens_per_round(question.alpha, shape.nodes, shape.steps)
    return theory.tokens_per_round(question.alpha, shape.steps)
