"""Checks and times the device at hand on random weights, so that nothing is downloaded."""

import dataclasses
import functools
import logging
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from spec_jax.bench import loop_cases
from spec_jax.bench.bandwidth import device_bandwidth
from spec_jax.bench.feature_checks import CheckError, FeatureChecks
from spec_jax.bench.loop_cases import NO_END, Timing, time_requests
from spec_jax.bench.machine import Report, new_report
from spec_jax.bench.peers.peer import UnavailableError
from spec_jax.bench.peers.with_t5x import load_t5x, time_t5x
from spec_jax.bench.summary import speedups
from spec_jax.bench.synthetic_pair import SyntheticPair
from spec_jax.bench.timing import median_seconds
from spec_jax.checkpoints.checkpoint import Checkpoint
from spec_jax.core.loop import Parts
from spec_jax.drafters import theory
from spec_jax.drafters.chain import Chain
from spec_jax.drafters.early_exit import EarlyExitGuesser
from spec_jax.drafters.guess_source import GuessSource
from spec_jax.drafters.model import ModelGuesser
from spec_jax.drafters.records import Acceptance, DraftShape, Load
from spec_jax.errors import InputError
from spec_jax.hardware.backend import Storage
from spec_jax.hardware.choice import Placement, accelerator_placement, default_storage
from spec_jax.hardware.memory import describe_room, device_bytes
from spec_jax.hardware.mesh import check_split
from spec_jax.hardware.rates import measured_rates
from spec_jax.limits import MAX_TREE
from spec_jax.loading.rules import choose_verifier
from spec_jax.models.config import Config
from spec_jax.models.linen import LinenModel
from spec_jax.models.synthetic import random_model, random_tensor
from spec_jax.planning.roofline import Share
from spec_jax.runtime.engine import Engine
from spec_jax.runtime.options import RowOptions
from spec_jax.runtime.requests import Request
from spec_jax.runtime.scoring import answer_log_probs

log = logging.getLogger(__name__)

PROMPTS = 4
FOREST_GUESSES = 8  # For each beam.
WEIGHTS_SHARE = 0.8  # Of a device's memory.


@dataclasses.dataclass(frozen=True)
class Checkup:
    target: Config
    draft: Config
    reference: Config  # Small enough for float32.
    mesh: Mesh | None = None
    input_length: int = 512
    max_new_tokens: int = 128
    alpha: float = 0.75
    gamma: int = 7
    widest: int = 64
    repeats: int = 3
    num_beams: int = 4
    minutes: float = 6  # No part is begun after this long.

    def run(self, save: Callable[[Report], object] = lambda report: None) -> Report:
        """Runs every part, whichever of them fail, and gives `save` the report after each."""
        for config in (self.target, self.reference):
            check_split(self._ways, "the model", config.split_sizes)
        deadline = time.monotonic() + 60 * self.minutes
        report = new_report()
        report["machine"] |= _describe_devices(self.mesh)
        report |= {"dtype": self._storage(), "skipped": {}, "failed": {}, "part_seconds": {}}
        for name, part in self._parts().items():
            began = time.monotonic()
            try:
                if began > deadline:
                    raise UnavailableError(f"{self.minutes:g} minutes had passed; raise --minutes")
                log.info("Checkup: %s", name)
                report[name] = part()
            except UnavailableError as error:
                report["skipped"][name] = str(error)
            except (CheckError, InputError) as error:
                report["failed"][name] = str(error)
            except Exception as error:
                if "RESOURCE_EXHAUSTED" in str(error):
                    room = describe_room(device_bytes())
                    report["skipped"][name] = f"out of memory, where {room}"
                else:  # Whoever reads the report may have no such device to find the cause on.
                    report["failed"][name] = traceback.format_exc().strip()
            report["part_seconds"][name] = time.monotonic() - began
            save(report)
        return report

    def _parts(self) -> dict[str, Callable[[], Any]]:
        """The quickest and the most telling come first."""

        @functools.cache
        def pair() -> tuple[LinenModel, LinenModel]:
            target = self._pair.target_model(self._placement(self._storage()))
            return target, self._pair.draft_model(self._placement(self._storage(True), draft=True))

        def in_float32() -> Report:
            pair.cache_clear()  # From here on, the memory is needed for other weights.
            return self._compare_in_float32()

        return {
            "bandwidth": lambda: self._bandwidth,
            **{f"{name} check": check for name, check in FeatureChecks(self.mesh).by_name.items()},
            "simulated": lambda: self._time_speedups(*pair()),
            "bitwise": lambda: self._compare_bits(*pair()),
            "passes": lambda: self._time_passes(*pair()),
            "beams": lambda: self._time_beams(*pair()),
            "float32": in_float32,
            "t5x": self._time_t5x,
        }

    @property
    def fits(self) -> bool:
        """Whether one device holds its share of the target, with room to work in."""
        return self._share().weight_bytes <= WEIGHTS_SHARE * device_bytes()

    @property
    def _ways(self) -> int:
        return self.mesh.shape["model"] if self.mesh else 1

    @functools.cached_property
    def _bandwidth(self) -> Report:
        return device_bandwidth()

    def _storage(self, draft: bool = False) -> Storage:
        return default_storage(draft, jax.devices()[0])

    def _share(self, draft: bool = False) -> Share:
        config, ways = (self.draft, 1) if draft else (self.target, self._ways)
        return Share(config, self._storage(draft), ways, 1, self.input_length, self.max_new_tokens)

    def _reading(self, draft: bool = False) -> Report:
        """The bytes of a step, and the seconds that it takes just to read them."""
        size = self._share(draft).step_bytes
        return {"bytes": size, "floor": size / self._bandwidth["bytes_per_second"]}

    @property
    def _pair(self) -> SyntheticPair:
        return SyntheticPair(self.target, self.draft, self.alpha)

    def _request(self, number: int = 0, beams: int = 1) -> list[Request]:
        """A batch of one, for the synthetic pair."""
        options = RowOptions(self.max_new_tokens, num_beams=beams)
        return [self._pair.request(self._prompts(number + 1)[-1], options, number)]

    def _placement(self, dtype: str, draft: bool = False) -> Placement:
        return accelerator_placement(dtype, draft=draft, mesh=self.mesh, device=jax.devices()[0])

    def _prompts(self, count: int) -> list[list[int]]:
        size = min(config.vocab_size for config in (self.target, self.draft, self.reference))
        prompts = np.random.default_rng(0).integers(1, size, size=(count, self.input_length))
        return list(prompts.tolist())

    def _engine(self, *parts: Any, bitwise: bool | str = "auto") -> Engine:
        return Engine(Parts(*parts), self.mesh, self.input_length, self.max_new_tokens, bitwise)

    def _drafting(
        self,
        target: LinenModel,
        draft: LinenModel,
        gamma: int | str = "auto",
        tree: int | None = None,
        bitwise: bool | str = "auto",
    ) -> Engine:
        """What `load` makes of a pair and these options."""
        rates = measured_rates(target.module.backend)
        drafter = GuessSource(draft).drafter(target, gamma, tree, rates)
        parts = Parts(target, drafter, choose_verifier("auto"))
        return Engine(parts, self.mesh, self.input_length, self.max_new_tokens, bitwise, rates)

    def _compare_bits(self, target: LinenModel, draft: LinenModel) -> Report:
        drafted = [self._drafting(target, draft, g, bitwise=True) for g in (self.gamma, "auto")]
        cases = [(drafted[n % 2], self._request(n)) for n in range(PROMPTS)]
        return _compare(self._engine(target, bitwise=True), cases)

    def _compare_in_float32(self) -> Report:
        """On plain random weights, whose choices depend on all the text. All but a layer draft."""
        target = random_model(self.reference, self._placement("float32"))
        guesser = EarlyExitGuesser.of(target, max(self.reference.decoder_layers - 1, 1))
        drafted = self._engine(target, Chain(guesser, self.gamma), bitwise=False)
        options = RowOptions(self.max_new_tokens)
        cases = [(drafted, [Request(prompt, options)]) for prompt in self._prompts(PROMPTS)]
        return _compare(self._engine(target, bitwise=False), cases)

    def _time_passes(self, target: LinenModel, draft: LinenModel) -> list[Report]:
        request, guesser = self._request(), ModelGuesser(draft)
        steady = self._engine(target, Chain(guesser, self.gamma))
        # One engine has room for every width, so that one prefill is compiled.
        wide = self._engine(target, Chain(guesser, max(self.widest - 1, 1)), bitwise=False)
        cases = {"draft step": loop_cases.guessing_case(steady, request)}
        for size in (2**power for power in range(self.widest.bit_length())):
            name = "plain step" if size == 1 else f"verify {size}"
            cases[name] = loop_cases.scoring_case(wide, request, size, size)
        return [
            {"pass": name, "seconds": seconds} | self._reading(draft=name == "draft step")
            for name, seconds in median_seconds(cases).items()
        ]

    def _time_speedups(self, target: LinenModel, draft: LinenModel) -> Report:
        """Those of a chain of `gamma` and, under "default", of what the policy chooses."""
        by_default = self._drafting(target, draft)
        shape = by_default.policy.choose(Load(), Acceptance()).shape
        runs = self._time_loops(
            {
                "plain step": self._engine(target, bitwise=False),
                "plain step, bitwise": self._engine(target, bitwise=True),
                "speculative round": self._drafting(target, draft, self.gamma),
                "default round": by_default,
            }
        )
        *plains, chain, default = runs.values()
        if any(run.tokens != plains[0].tokens for run in runs.values()):
            raise CheckError("the synthetic pair's answers differ from plain decoding's")
        for stats in (chain.stats, default.stats):
            self._pair.check_agreement(stats)

        def figures(run: Timing) -> Report:
            ratios = speedups([[each] for each in plains], [run])
            return {
                "measured_alpha": run.stats.alpha,
                "guesses_per_round": run.stats.drafted / run.stats.rounds,
                "tokens_per_round": run.stats.tokens_per_round,
                "tokens_per_second": 1 / run.decoding_per_token,
                **{name: ratio["overall"] for name, ratio in ratios.items()},
            }

        return {
            "pair": "synthetic",
            "alpha": self.alpha,
            "gamma": self.gamma,
            "expected_tokens_per_round": theory.tokens_per_round(self.alpha, self.gamma),
            **figures(chain),
            "default": figures(default) | {"gamma": shape.steps, "tree": shape.nodes or None},
            "loops": [self._loop_row(name, run) for name, run in runs.items()],
        }

    def _time_beams(self, target: LinenModel, draft: LinenModel) -> Report:
        """Only a round's time is measured, since the pair was not built to agree on beams."""
        if self.num_beams == 1:
            raise UnavailableError("--num_beams is 1")
        shape = DraftShape.forest(min(FOREST_GUESSES * self.num_beams, MAX_TREE), self.num_beams)
        engines = {
            "plain beam step": self._engine(target),
            "speculative beam round": self._drafting(target, draft, shape.steps, shape.nodes),
        }
        runs = self._time_loops(engines, self.num_beams)
        step, round_ = (self._loop_row(name, run) for name, run in runs.items())
        steps = theory.forest_steps_per_round(shape.nodes, shape.steps, self.num_beams)
        return {
            "num_beams": self.num_beams,
            "guesses": shape.nodes,
            "assumed_steps_per_round": steps,
            "decoding_speedup": steps * step["seconds"] / round_["seconds"],
            "loops": [step, round_ | {"seconds_per_token": None}],
        }

    def _time_loops(self, engines: dict[str, Engine], beams: int = 1) -> dict[str, Timing]:
        """For each engine, the sum of `repeats` generations."""
        batches = [self._request(number, beams) for number in range(self.repeats)]
        for engine in engines.values():
            time_requests(engine, NO_END, batches[0])  # Compiles, which saves a dropped pass.
        cases = {name: (engine, batches) for name, engine in engines.items()}
        return {name: only for name, (only,) in loop_cases.time_batches(cases, NO_END).items()}

    def _loop_row(self, name: str, run: Timing) -> Report:
        """The time of one turn of the loop, and of a token with the prompt's share."""
        return self._reading() | {
            "pass": name,
            "seconds": run.decoding / run.stats.rounds,
            "seconds_per_token": run.total_per_token,
        }

    def _time_t5x(self) -> Report:
        if self.mesh is not None:
            raise UnavailableError("T5X is timed on one device only")
        read: Any = functools.partial(random_tensor, self.target, self._storage())
        # No token has the id of this end token, so every answer runs to the limit.
        checkpoint = Checkpoint("random weights", self.target, (self.target.vocab_size,), read)
        # T5X stays in this process, since another could not open a TPU that this one holds.
        decode, prompts = load_t5x(checkpoint, self._storage()), self._prompts(1) * self.repeats
        seconds = time_t5x(decode, prompts, self.max_new_tokens, bucket=self.input_length)
        return self._reading() | {"pass": "T5X", "seconds_per_token": seconds}


def _describe_devices(mesh: Mesh | None) -> Report:
    return {
        "devices": jax.device_count(),
        "mesh": mesh and dict(mesh.shape),
        "runtime": " ".join(jax.devices()[0].client.platform_version.split()),
    }


def _compare(plain: Engine, cases: Sequence[tuple[Engine, list[Request]]]) -> Report:
    """Decodes each batch of one with its own engine, and with the `plain` one."""
    differences, accepted, corrected, same_bits = [], 0, 0, 0
    for engine, batch in cases:
        slow, fast = (time_requests(each, NO_END, batch) for each in (plain, engine))
        accepted, corrected = accepted + fast.stats.accepted, corrected + fast.stats.corrected
        same_bits += (slow.tokens, slow.logprobs) == (fast.tokens, fast.logprobs)
        if places := np.flatnonzero(np.array(slow.tokens) != fast.tokens).tolist():
            log_probs = answer_log_probs(plain.parts.target, batch[0].ids, slow.tokens[0])
            second, first = np.sort(log_probs[places[0]])[-2:]
            differences.append({"place": places[0], "margin": float(first - second)})
    counts = {"prompts": len(cases), "accepted": accepted, "corrected": corrected}
    return counts | {"same_bits": same_bits, "differences": differences}


def failures(report: Report) -> dict[str, str]:
    """What went wrong, by the name of the part."""
    found = dict(report["failed"])
    if "bitwise" in report and report["bitwise"]["same_bits"] < report["bitwise"]["prompts"]:
        found["bitwise"] = "with bitwise on, a draft changed the target's bits"
    if "float32" in report and report["float32"]["differences"]:
        found["float32"] = "speculative and plain decoding differ in float32"
    return found
