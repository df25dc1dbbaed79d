"""Checks and times the device at hand on random weights, so that nothing is downloaded."""

import dataclasses
import functools
import logging
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from spec_jax.bench import loop_cases
from spec_jax.bench.bandwidth import device_bandwidth
from spec_jax.bench.forced import ForcedAcceptance
from spec_jax.bench.loop_cases import NO_END, Timing, time_requests
from spec_jax.bench.machine import Report, new_report
from spec_jax.bench.peers.peer import UnavailableError
from spec_jax.bench.peers.with_t5x import load_t5x, time_t5x
from spec_jax.bench.summary import speedups
from spec_jax.bench.timing import median_seconds
from spec_jax.checkpoints.checkpoint import Checkpoint
from spec_jax.core.loop import Parts
from spec_jax.drafters import theory
from spec_jax.drafters.chain import Chain
from spec_jax.drafters.early_exit import EarlyExitGuesser
from spec_jax.drafters.model import ModelGuesser
from spec_jax.drafters.policy import DraftShape
from spec_jax.drafters.tree import ModelTreeGuesser, Tree
from spec_jax.hardware.backend import Storage
from spec_jax.hardware.choice import accelerator_placement, default_storage
from spec_jax.hardware.memory import describe_room, device_bytes
from spec_jax.hardware.mesh import check_split
from spec_jax.models.config import Config
from spec_jax.models.linen import LinenModel
from spec_jax.models.synthetic import random_model, random_tensor
from spec_jax.planning.question import USUAL_GUESSES
from spec_jax.planning.roofline import Share
from spec_jax.runtime.engine import Engine
from spec_jax.runtime.options import RowOptions
from spec_jax.runtime.requests import Request
from spec_jax.runtime.scoring import answer_log_probs

log = logging.getLogger(__name__)

PROMPTS = 4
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
        """Runs the parts, the most telling first, and gives `save` the report after each."""
        for config in (self.target, self.reference):
            check_split(self._ways, "the model", config.split_sizes)
        deadline = time.monotonic() + 60 * self.minutes
        report = new_report()
        report |= {"bandwidth": self._bandwidth, "dtype": self._storage(), "skipped": {}}

        @functools.cache
        def pair() -> tuple[LinenModel, LinenModel]:
            target = self._model(self.target, self._storage())
            return target, self._model(self.draft, self._storage(draft=True), draft=True)

        def in_float32() -> Report:
            pair.cache_clear()  # From here on, the memory is needed for other weights.
            return self._compare(self._model(self.reference, "float32"), bitwise=False)

        parts: dict[str, Callable[[], Any]] = {
            "bitwise": lambda: self._compare(pair()[0], bitwise=True),
            "simulated": lambda: self._simulate(*pair()),
            "passes": lambda: self._time_passes(*pair()),
            "beams": lambda: self._time_beams(*pair()),
            "float32": in_float32,
            "t5x": self._time_t5x,
        }
        for name, part in parts.items():
            try:
                if time.monotonic() > deadline:
                    raise UnavailableError(f"{self.minutes:g} minutes had passed; raise --minutes")
                report[name] = part()
            except UnavailableError as error:
                report["skipped"][name] = str(error)
            except jax.errors.JaxRuntimeError as error:
                if "RESOURCE_EXHAUSTED" not in str(error):
                    raise
                report["skipped"][name] = f"out of memory, where {describe_room(device_bytes())}"
            save(report)
        return report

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

    def _request(self, prompt: list[int], sample_id: int = 0, beams: int = 1) -> list[Request]:
        return [Request(prompt, RowOptions(self.max_new_tokens, num_beams=beams), sample_id)]

    def _model(self, config: Config, dtype: str, draft: bool = False) -> LinenModel:
        log.info("Making random %s weights", dtype)
        return random_model(config, accelerator_placement(dtype, draft=draft, mesh=self.mesh))

    def _prompts(self, count: int) -> list[list[int]]:
        size = min(config.vocab_size for config in (self.target, self.draft, self.reference))
        prompts = np.random.default_rng(0).integers(1, size, size=(count, self.input_length))
        return list(prompts.tolist())

    def _engine(self, *parts: Any, bitwise: bool | str = "auto") -> Engine:
        return Engine(Parts(*parts), self.mesh, self.input_length, self.max_new_tokens, bitwise)

    def _compare(self, target: LinenModel, bitwise: bool) -> Report:
        """All but the last layer draft, since an unrelated random model would never be right."""
        log.info("Comparing speculative and plain decoding")
        guesser = EarlyExitGuesser.of(target, max(target.module.config.decoder_layers - 1, 1))
        drafted = self._engine(target, Chain(guesser, self.gamma), bitwise=bitwise)
        engines = self._engine(target, bitwise=bitwise), drafted
        differences, accepted, corrected, same_bits = [], 0, 0, 0
        for prompt in self._prompts(PROMPTS):
            plain, fast = (time_requests(each, NO_END, self._request(prompt)) for each in engines)
            accepted, corrected = accepted + fast.stats.accepted, corrected + fast.stats.corrected
            same_bits += (plain.tokens, plain.logprobs) == (fast.tokens, fast.logprobs)
            if places := np.flatnonzero(np.array(plain.tokens) != fast.tokens).tolist():
                log_probs = answer_log_probs(target, prompt, plain.tokens[0])[places[0]]
                second, first = np.sort(log_probs)[-2:]
                differences.append({"place": places[0], "margin": float(first - second)})
        counts = {"prompts": PROMPTS, "accepted": accepted, "corrected": corrected}
        return counts | {"same_bits": same_bits, "differences": differences}

    def _time_passes(self, target: LinenModel, draft: LinenModel) -> list[Report]:
        log.info("Timing single passes")
        request, guesser = self._request(self._prompts(1)[0]), ModelGuesser(draft)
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

    def _simulate(self, target: LinenModel, draft: LinenModel) -> Report:
        log.info("Timing the whole loop at a forced acceptance rate")
        chain = Chain(ModelGuesser(draft), self.gamma)
        runs = self._time_loops(
            {
                "plain step": self._engine(target, bitwise=False),
                "plain step, bitwise": self._engine(target, bitwise=True),
                "speculative round": self._engine(target, chain, ForcedAcceptance(self.alpha)),
            }
        )
        *plains, fast = runs.values()
        ratios = speedups([[each] for each in plains], [fast])
        return {
            "alpha": self.alpha,
            "gamma": self.gamma,
            "tokens_per_round": fast.stats.tokens_per_round,
            "expected_tokens_per_round": theory.tokens_per_round(self.alpha, self.gamma),
            **{name: ratio["overall"] for name, ratio in ratios.items()},
            "loops": [self._loop_row(name, run) for name, run in runs.items()],
        }

    def _time_beams(self, target: LinenModel, draft: LinenModel) -> Report:
        """A round takes as long whether its guesses are right or, as here, wrong."""
        if self.num_beams == 1:
            raise UnavailableError("--num_beams is 1")
        log.info("Timing beam search")
        shape = DraftShape.forest(USUAL_GUESSES * self.num_beams, self.num_beams)
        tree = Tree(ModelTreeGuesser(draft), shape.nodes, shape.steps)
        engines = {
            "plain beam step": self._engine(target),
            "speculative beam round": self._engine(target, tree),
        }
        runs = self._time_loops(engines, self.num_beams)
        step, round_ = (self._loop_row(name, run) for name, run in runs.items())
        steps = shape.steps_per_pass(self.num_beams)
        return {
            "num_beams": self.num_beams,
            "guesses": tree.gamma,
            "assumed_steps_per_round": steps,
            "decoding_speedup": steps * step["seconds"] / round_["seconds"],
            "loops": [step, round_ | {"seconds_per_token": None}],
        }

    def _time_loops(self, engines: dict[str, Engine], beams: int = 1) -> dict[str, Timing]:
        """For each engine, the sum of `repeats` generations."""
        (prompt,) = self._prompts(1)
        first, *others = (self._request(prompt, n, beams) for n in range(self.repeats + 1))
        for engine in engines.values():
            time_requests(engine, NO_END, first)  # Compiles, which saves a dropped pass.
        cases = {name: (engine, others) for name, engine in engines.items()}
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
        log.info("Timing T5X's own decoding")
        seconds = time_t5x(decode, prompts, self.max_new_tokens, bucket=self.input_length)
        return self._reading() | {"pass": "T5X", "seconds_per_token": seconds}


def failures(report: Report) -> list[str]:
    """The promises that the device broke."""
    found = []
    if "bitwise" in report and report["bitwise"]["same_bits"] < report["bitwise"]["prompts"]:
        found.append("with bitwise on, a draft changed the target's bits")
    if "float32" in report and report["float32"]["differences"]:
        found.append("speculative and plain decoding differ in float32")
    return found
