"""Will it fit, and what will it gain?"""

import dataclasses
import functools
import importlib.util
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

from spec_jax.core.loop import Parts
from spec_jax.drafters.model import READ_WIDTH
from spec_jax.drafters.recipe import AUTO_TREE_DEPTH, Recipe
from spec_jax.errors import InputError
from spec_jax.hardware.choice import accelerator_placement, parse_dtype
from spec_jax.hardware.costs import ACCELERATOR_BLOCK
from spec_jax.hardware.mesh import MeshOption, check_split, make_mesh, mesh_shape
from spec_jax.limits import (
    MAX_BATCH_SIZE,
    MAX_NEW_TOKENS,
    MAX_PROMPT_TOKENS,
    check_gamma,
    check_tree,
    check_whole_number,
)
from spec_jax.loading.rules import choose_verifier
from spec_jax.models.assembly import Config, check_same_kind
from spec_jax.models.linen import LinenModel
from spec_jax.models.synthetic import abstract_model
from spec_jax.planning import theory
from spec_jax.planning.chips import Slice
from spec_jax.planning.compiler import Compiler, absent_devices
from spec_jax.planning.roofline import Share
from spec_jax.runtime.shapes import DEFAULT_CAPACITY, SHORTEST_BUCKET, bucket

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Question:
    chip: str = "v4"
    mesh: MeshOption = None  # By default the target is split over every chip.
    input_length: int = 512
    max_new_tokens: int = 256
    batch_size: int = 1
    alpha: float = 0.75
    gamma: int | str = "auto"
    tree: int | None = None
    verifier: str = "auto"
    dtype: str = "auto"
    draft_dtype: str = "auto"

    def __post_init__(self) -> None:
        check_whole_number("input_length", self.input_length, 1, MAX_PROMPT_TOKENS)
        check_whole_number("max_new_tokens", self.max_new_tokens, 1, MAX_NEW_TOKENS)
        check_whole_number("batch_size", self.batch_size, 1, MAX_BATCH_SIZE)
        check_gamma(self.gamma)
        check_tree(self.tree)
        choose_verifier(self.verifier, for_tree=self.tree is not None)
        if not isinstance(self.alpha, numbers.Real) or not 0 <= self.alpha <= 1:
            raise InputError(f"alpha is a probability, from 0 to 1, not {self.alpha!r}")
        if (used := math.prod(self.mesh_shape)) != (chips := self.hardware.chips):
            raise InputError(f"the mesh has {used} chips, and {self.chip} has {chips}")

    @property
    def hardware(self) -> Slice:
        return Slice.named(self.chip)

    @property
    def mesh_shape(self) -> tuple[int, int]:
        return mesh_shape(self.hardware.chips if self.mesh is None else self.mesh)

    @property
    def block(self) -> int:
        """The tokens in a verification. All are computed, whether they are used or not."""
        return 1 + (
            self.tree or (ACCELERATOR_BLOCK - 1 if self.gamma == "auto" else int(self.gamma))
        )

    def share(self, config: Config, draft: bool) -> Share:
        """With lengths rounded up as the Decoder rounds them."""
        data, model = self.mesh_shape
        return Share(
            config,
            parse_dtype(self.draft_dtype if draft else self.dtype) or "bfloat16",
            ways=1 if draft else model,
            rows=bucket(math.ceil(self.batch_size / data)),
            prompt=bucket(self.input_length, SHORTEST_BUCKET),
            output=bucket(self.max_new_tokens, DEFAULT_CAPACITY),
        )


class Programs:
    """The programs that would run, compiled."""

    def __init__(self, question: Question, target: Config) -> None:
        data, model = question.mesh_shape
        self._question, share = question, question.share(target, draft=False)
        self._mesh = make_mesh({"data": data, "model": model}, absent_devices(question.hardware))
        assert self._mesh is not None
        self._compiler = Compiler(self._mesh, data * share.rows, share.prompt, share.output)
        self._target = self._model(target, draft=False)
        self.target_cycles: Callable[[int], int] = functools.cache(
            functools.partial(self._compiler.cycles, self._target)
        )

    def draft_cycles(self, draft: Config) -> int:
        return self._compiler.cycles(self._model(draft, draft=True), READ_WIDTH)

    def generation(self, draft: Config) -> Any:
        question, recipe = self._question, Recipe(self._model(draft, draft=True))
        drafter = recipe.drafter(self._target, question.gamma, question.tree)
        rule = choose_verifier(question.verifier, for_tree=question.tree is not None)
        return self._compiler.generation(Parts(self._target, drafter, rule))

    def _model(self, config: Config, draft: bool) -> LinenModel:
        dtype = self._question.draft_dtype if draft else self._question.dtype
        return abstract_model(config, accelerator_placement(dtype, draft=draft, mesh=self._mesh))


def make_plan(
    question: Question,
    name: str,
    target: Config,
    drafts: Mapping[str, Config],
    compile_: bool = True,
) -> dict[str, Any]:
    """The report, ready for JSON. Without libtpu it comes from the roofline alone."""
    check_split(question.mesh_shape[1], name, target.split_sizes)
    for draft in drafts.values():
        check_same_kind(draft, target)
    compiling = compile_ and importlib.util.find_spec("libtpu") is not None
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
    large, small = question.share(target, draft=False), question.share(draft, draft=True)
    passes = {
        "draft step": small.work(1, chip)._asdict(),
        "plain step": large.work(1, chip)._asdict(),
        "verification": large.work(question.block, chip)._asdict(),
    }
    memory: dict[str, Any] = {
        "weights": large.weight_bytes + small.weight_bytes,
        "temporaries": large.cache_bytes + small.cache_bytes,
    }
    compiled = False
    if programs is not None and sum(memory.values()) <= chip.memory:
        try:
            sizes = programs.generation(draft).memory_analysis()
        except RuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            memory["temporaries"] = None
        else:
            compiled = True
            memory["weights"] = sizes.argument_size_in_bytes
            memory["temporaries"] = sizes.temp_size_in_bytes + sizes.generated_code_size_in_bytes
            passes["draft step"]["cycles"] = programs.draft_cycles(draft)
            passes["plain step"]["cycles"] = programs.target_cycles(1)
            passes["verification"]["cycles"] = programs.target_cycles(question.block)

    guess, step, check = (each["cycles" if compiled else "seconds"] for each in passes.values())
    step = min(step, check)  # A plain step could always be done as a block, so it costs no more.
    fits = None not in memory.values() and sum(memory.values()) <= chip.memory
    facts = {"compiled": compiled, "fits": fits, "memory_bytes": memory, "passes": passes}
    return facts | _gain(question, guess / step, check / step)


def _gain(question: Question, c: float, verification: float) -> dict[str, Any]:
    def tokens(steps: int) -> float:
        if question.tree:
            return theory.tree_tokens_per_round(question.alpha, question.tree, steps)
        return theory.tokens_per_round(question.alpha, steps)

    def speedup(steps: int) -> float:
        return tokens(steps) / (steps * c + verification)

    best = max(range(1, max(AUTO_TREE_DEPTH, question.block)), key=speedup)
    gamma = best if question.gamma == "auto" else int(question.gamma)
    return {
        "c": c,
        "verification_cost": verification,
        "best_gamma": best,
        "gamma": gamma,
        "tokens_per_round": tokens(gamma),
        "speedup": speedup(gamma),
    }
