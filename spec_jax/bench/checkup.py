"""Checks and times the device at hand on random weights, so that nothing is downloaded."""

import dataclasses
import functools
import logging
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from spec_jax.bench import step_costs
from spec_jax.bench.machine import describe_machine
from spec_jax.bench.timing import interleave, time_requests
from spec_jax.core.loop import Parts
from spec_jax.core.protocols import Proposal, Verdict
from spec_jax.core.sampling import Noise, Role, Sampler
from spec_jax.core.verifiers import TokenVerifier
from spec_jax.drafters.chain import Chain
from spec_jax.drafters.early_exit import EarlyExitGuesser
from spec_jax.drafters.model import ModelGuesser
from spec_jax.hardware.choice import accelerator_placement
from spec_jax.hardware.mesh import check_split
from spec_jax.models.assembly import Config
from spec_jax.models.linen import LinenModel
from spec_jax.models.synthetic import random_model
from spec_jax.planning import theory
from spec_jax.planning.chips import CHIPS
from spec_jax.planning.roofline import Share
from spec_jax.runtime.engine import Engine
from spec_jax.runtime.options import RowOptions
from spec_jax.runtime.requests import Request
from spec_jax.runtime.scoring import answer_log_probs
from spec_jax.tables import markdown_table

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
PROMPTS = 8
NO_END = [-1]  # No token ends an output.
# Published bytes a second, by a part of the device's name.
BANDWIDTHS = {
    "TPU v4": CHIPS["v4"].bandwidth,
    "TPU v5 lite": CHIPS["v5e"].bandwidth,
    "TPU v5": CHIPS["v5p"].bandwidth,
    "TPU v6": CHIPS["v6e"].bandwidth,
    "H100 80GB HBM3": 3.35e12,
    "H200": 4.8e12,
}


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

    def run(self) -> dict[str, Any]:
        for config in (self.target, self.reference):
            check_split(self._ways, "the model", config.split_sizes)
        report = {"format_version": FORMAT_VERSION, "machine": describe_machine()}
        report["float32"] = self._compare(self._model(self.reference, "float32"))
        target, draft = self._model(self.target), self._model(self.draft, draft=True)
        report["bfloat16"] = self._compare(target)
        report["passes"] = self._time_passes(target, draft)
        return report | {"simulated": self._simulate(target, draft)}

    @property
    def _ways(self) -> int:
        return self.mesh.shape["model"] if self.mesh else 1

    def _request(self, prompt: list[int], sample_id: int = 0) -> list[Request]:
        return [Request(prompt, RowOptions(self.max_new_tokens), sample_id)]

    def _model(self, config: Config, dtype: str = "bfloat16", draft: bool = False) -> LinenModel:
        log.info("Making random %s weights", dtype)
        return random_model(config, accelerator_placement(dtype, draft=draft, mesh=self.mesh))

    def _prompts(self, count: int) -> list[list[int]]:
        size = min(config.vocab_size for config in (self.target, self.draft, self.reference))
        prompts = np.random.default_rng(0).integers(size, size=(count, self.input_length))
        return list(prompts.tolist())

    def _engine(self, *parts: Any) -> Engine:
        return Engine(Parts(*parts), self.mesh, self.input_length, self.max_new_tokens)

    def _compare(self, target: LinenModel) -> dict[str, Any]:
        """All but the last layer draft, since an unrelated random model would never be right."""
        log.info("Comparing speculative and plain decoding")
        guesser = EarlyExitGuesser.of(target, max(target.module.config.decoder_layers - 1, 1))
        engines = self._engine(target), self._engine(target, Chain(guesser, self.gamma))
        differences, accepted, corrected = [], 0, 0
        for prompt in self._prompts(PROMPTS):
            plain, fast = (time_requests(each, NO_END, self._request(prompt)) for each in engines)
            accepted, corrected = accepted + fast.stats.accepted, corrected + fast.stats.corrected
            if places := np.flatnonzero(np.array(plain.tokens) != fast.tokens).tolist():
                log_probs = answer_log_probs(target, prompt, plain.tokens[0])[places[0]]
                second, first = np.sort(log_probs)[-2:]
                differences.append({"place": places[0], "margin": float(first - second)})
        counts = {"prompts": PROMPTS, "accepted": accepted, "corrected": corrected}
        return counts | {"differences": differences}

    def _time_passes(self, target: LinenModel, draft: LinenModel) -> list[dict[str, Any]]:
        log.info("Timing single passes")
        request, guesser = self._request(self._prompts(1)[0]), ModelGuesser(draft)
        steady = self._engine(target, Chain(guesser, self.gamma))
        probes: dict[Hashable, step_costs.Probe] = {
            "draft step": step_costs.guessing_probe(steady, request),
            "plain step": step_costs.scoring_probe(self._engine(target), request, 1),
        }
        for size in (2**power for power in range(1, self.widest.bit_length())):
            engine = self._engine(target, Chain(guesser, size - 1))
            probes[f"verify {size}"] = step_costs.scoring_probe(engine, request, size)

        kind = jax.devices()[0].device_kind
        bandwidth = next((rate for name, rate in BANDWIDTHS.items() if name in kind), None)
        rows = []
        for name, seconds in step_costs.median_times(probes).items():
            config, ways = (self.draft, 1) if name == "draft step" else (self.target, self._ways)
            share = Share(config, "bfloat16", ways, 1, self.input_length, self.max_new_tokens)
            floor = bandwidth and share.step_bytes / bandwidth
            rows.append(
                {"pass": name, "seconds": seconds, "bytes": share.step_bytes, "floor": floor}
            )
        return rows

    def _simulate(self, target: LinenModel, draft: LinenModel) -> dict[str, Any]:
        log.info("Timing the whole loop at a forced acceptance rate")
        chain = Chain(ModelGuesser(draft), self.gamma)
        engines = self._engine(target), self._engine(target, chain, ForcedAcceptance(self.alpha))

        def decode(engine: Engine, sample: int) -> Any:
            return time_requests(engine, NO_END, self._request(self._prompts(1)[0], sample))

        contenders = {index: functools.partial(decode, each) for index, each in enumerate(engines)}
        # The first turn compiles.
        plain, fast = (
            r[0][1:] for r in interleave(contenders, range(self.repeats + 1), 1).values()
        )
        return {
            "alpha": self.alpha,
            "gamma": self.gamma,
            "tokens_per_round": sum(t.stats.tokens for t in fast)
            / sum(t.stats.rounds for t in fast),
            "expected_tokens_per_round": theory.tokens_per_round(self.alpha, self.gamma),
            "decoding_speedup": sum(t.decoding for t in plain) / sum(t.decoding for t in fast),
            "end_to_end_speedup": sum(t.total for t in plain) / sum(t.total for t in fast),
        }


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class ForcedAcceptance:
    """Does the token rule's work, and then accepts each guess with probability `alpha`."""

    alpha: float
    coupled = False
    lossy = True

    def verify(self, logits: Array, proposal: Proposal, sampler: Sampler, noise: Noise) -> Verdict:
        passes = jax.random.bernoulli(noise.fresh(Role.ACCEPT), self.alpha, proposal.tokens.shape)
        accepted = jnp.minimum(jnp.cumprod(passes).sum(), proposal.lengths)
        return TokenVerifier().verify(logits, proposal, sampler, noise)._replace(accepted=accepted)


def format_checkup(report: dict[str, Any]) -> str:
    lines = [f"Random weights on {report['machine']['device']}"]
    for dtype in ("float32", "bfloat16"):
        check = report[dtype]
        partings = "".join(
            f"\n  one first differs at token {each['place']}, where the top two logits are "
            f"{each['margin']:.2g} apart"
            for each in check["differences"]
        )
        lines.append(
            f"{dtype}: {check['prompts'] - len(check['differences'])} of {check['prompts']} "
            f"outputs equal plain decoding's, with {check['accepted']} guesses accepted and "
            f"{check['corrected']} corrected{partings}"
        )
    step = report["passes"][1]["seconds"]
    passes = [
        {
            "pass": row["pass"],
            "ms": f"{1e3 * row['seconds']:.3f}",
            "plain steps": f"{row['seconds'] / step:.3f}",
            "GB/s": f"{row['bytes'] / row['seconds'] / 1e9:.0f}",
            "floor ms": f"{1e3 * row['floor']:.3f}" if row["floor"] else "unknown",
        }
        for row in report["passes"]
    ]
    loop = report["simulated"]
    simulated = (
        f"SIMULATED acceptance, α = {loop['alpha']:g} and γ = {loop['gamma']}: "
        f"{loop['tokens_per_round']:.2f} tokens a round, decoding {loop['decoding_speedup']:.2f}× "
        f"as fast, and {loop['end_to_end_speedup']:.2f}× end to end"
    )
    return "\n\n".join([*lines, markdown_table(passes), simulated])
