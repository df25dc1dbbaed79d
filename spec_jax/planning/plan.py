"""Will it fit, and what will it gain?"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from spec_jax.drafters import theory
from spec_jax.drafters.guess_source import TREE_DEPTH
from spec_jax.hardware.mesh import check_split
from spec_jax.hardware.traits import ACCELERATOR
from spec_jax.limits import MAX_TREE
from spec_jax.models.assembly import check_same_kind
from spec_jax.models.config import Config
from spec_jax.planning.devices import can_compile
from spec_jax.planning.hlo import Program
from spec_jax.planning.programs import Programs
from spec_jax.planning.question import Question

FORMAT_VERSION = 1
SUGGESTED_TREE = 31  # With its root it fills two of a TPU's tiles.
# Assumed: what a GPU takes to start a kernel after the one before it, beside the kernel's work.
KERNEL_SECONDS = 2e-6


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
    passes = {
        "draft step": small.work(question.forest.width if question.forest else 1, chip),
        "plain step": large.work(question.num_beams, chip),
        "verification": large.work(question.block, chip),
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
        passes["verification"]["cycles"] = counted.target_cycles(question.block)

    guess, step, check = (
        each["cycles"] if counted else estimated_seconds(each) for each in passes.values()
    )
    step = min(step, check)  # A plain step could always be done as a block, so it costs no more.
    fits = None not in memory.values() and sum(memory.values()) <= chip.memory
    facts = {"compiled": compiled, "fits": fits, "memory_bytes": memory, "passes": passes}
    if large.offloaded:
        facts["host_bytes"] = question.share(target, draft=False).weight_bytes - large.weight_bytes

    def gain(question: Question) -> dict[str, Any]:
        if counted is None:
            work = passes["verification"] | large.work(question.block, chip)
            return _gain(question, guess / step, estimated_seconds(work) / step)
        found = _gain(question, guess / step, counted.target_cycles(question.block) / step)
        # The parts choose γ. The speed-up is from the whole round, with its bookkeeping.
        cost = counted.round_cycles(draft, found["gamma"], question.tree) / step
        return found | {"round_cost": cost, "speedup": found["tokens_per_round"] / cost}

    gains = [gain(question)]
    left_open = (question.gamma, question.tree, question.num_beams) == ("auto", None, 1)
    # A tree's round has other kernels than those that were counted.
    if left_open and question.verifier in ("auto", "coupled") and not chip.card:
        size = MAX_TREE if large.offloaded else SUGGESTED_TREE
        gains.append(gain(dataclasses.replace(question, tree=size)))
    return facts | gains[0] | {"best": max(gains, key=lambda each: each["speedup"])}


def estimated_seconds(work: Mapping[str, float]) -> float:
    """Of one of a plan's passes: its roofline, and the start of each kernel that was counted."""
    return work["seconds"] + KERNEL_SECONDS * work.get("kernels", 0)


def _count_kernels(passes: dict[str, Any], generation: Any, plain: Any) -> None:
    """The verification is given all that a round launches outside the draft's steps."""
    step, rest = Program(generation.as_text()).kernel_counts()
    passes["draft step"]["kernels"], passes["verification"]["kernels"] = step, rest
    passes["plain step"]["kernels"] = Program(plain.as_text()).kernel_counts()[1]


def _gain(question: Question, c: float, verification: float) -> dict[str, Any]:
    """The speed-up, from the costs of a draft step and of a verification in plain steps."""
    forest, tree = question.forest, question.tree

    def tokens(steps: int) -> float:
        if forest:  # Its rate was counted for a real pair, so α plays no part.
            return theory.forest_steps_per_round(forest.nodes, forest.steps, question.num_beams)
        if tree:
            return theory.tree_tokens_per_round(question.alpha, tree, steps)
        return theory.tokens_per_round(question.alpha, steps)

    def cost(steps: int) -> float:
        return steps * c + verification

    if forest:
        best = gamma = forest.steps
    else:
        most = min(TREE_DEPTH, tree) if tree else max(ACCELERATOR.widest_block, question.block) - 1
        best = max(range(1, most + 1), key=lambda steps: tokens(steps) / cost(steps))
        gamma = best if question.gamma == "auto" else int(question.gamma)
    return {
        "c": c,
        "verification_cost": verification,
        "best_gamma": best,
        "gamma": gamma,
        "tree": forest.nodes if forest else tree,
        "tokens_per_round": tokens(gamma),
        "round_cost": cost(gamma),
        "speedup": tokens(gamma) / cost(gamma),
    }
