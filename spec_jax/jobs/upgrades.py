"""Brings what earlier releases stored into today's form, as it is opened.

The rest of `jobs` knows only today's form. To change that form, raise `FORMAT_VERSION` and add a
step to `upgrade_manifest`. The file itself is rewritten when its run is next carried on.
"""

from pathlib import Path
from typing import Any

from spec_jax.core.protocols import Drafter
from spec_jax.drafters.chain import Chain
from spec_jax.drafters.chain_with_lookup import ChainWithLookup
from spec_jax.drafters.early_exit import EarlyExitGuesser
from spec_jax.drafters.head import HeadGuesser
from spec_jax.drafters.model import ModelGuesser
from spec_jax.drafters.self_draft import SelfGuesser
from spec_jax.durable import work_folder
from spec_jax.hardware.choice import backend_of
from spec_jax.models.linen import LinenModel
from spec_jax.models.sizes import step_cost, weight_bytes

FORMAT_VERSION = 4
UNKNOWN = "(not recorded)"  # A stored setting that every value matches.
AUTO_VERIFIER = "auto verifier"  # In `models`: the rule that verifier="auto" stands for.
EARLIER_STOPPING = "stops guessing as before version 4"  # In `models` too.
RECORDING_DIGEST, OTHER_FIELDS_DIGEST = "the recording's digest", "the other fields' digest"
# `generate` once wrote these formats whatever its output was called.
FORMATS_UNDER_ANY_NAME = ("jsonl", "text")


def upgrade_manifest(stored: dict[str, Any]) -> dict[str, Any]:
    """`stored` is a manifest of any version, or a transcript's record. It must have settings."""
    version, settings = stored["format_version"], dict(stored["settings"])
    models = dict(stored.get("models", {}))  # Version 1 has none.
    if "recording" in stored:  # A transcript's record had a format of its own, at version 1.
        settings[RECORDING_DIGEST] = stored["recording"]
    elif version < 3:
        models[AUTO_VERIFIER] = "token"
        if "the examples' digest" in settings:  # `infer` did not yet keep an input's other fields.
            settings[OTHER_FIELDS_DIGEST] = UNKNOWN
    if version < 4:
        models[EARLIER_STOPPING] = True
    # With any of these, "auto" has always meant what it means today.
    names = ("lenience", "tree", "memory_limit")
    if any(settings.get(f"spec_jax.load.{name}") is not None for name in names):
        models.pop(AUTO_VERIFIER, None)
    # Before version 3 no commits were recorded, and a run kept to the cached ones.
    return {"settings": settings, "models": models, "commits": stored.get("commits")}


def upgrade_journal_line(content: Any, number: int) -> Any:
    """Returns `[index, record]`, given the content of the line with this number, from 0.

    Before version 3 the lines were in order, and each was a record alone, with its inputs. A run
    that has been carried on since then has lines of both kinds.
    """
    if not isinstance(content, dict):
        return content
    return [number, {key: value for key, value in content.items() if key != "inputs"}]


def with_earlier_stopping(target: LinenModel, drafter: Drafter) -> Drafter:
    """The drafter, with the `min_chance` that runs had before version 4.

    Under the token and block rules that decides what a seed gives, so such a run must keep it. The
    numbers here are part of the format, and are never tuned.
    """
    chain: Any = drafter.chain if isinstance(drafter, ChainWithLookup) else drafter
    traits, search, row = backend_of(target).traits, 0.005, 0.0  # In steps of the target.
    if traits.name == "kernel" and step_cost(target, traits.typical_rates).free_tokens <= 12:
        by_bytes = {4: 0.03, 2: 0.10, 1: 0.25}
        row = by_bytes[min(by_bytes, key=lambda size: abs(size - weight_bytes(target)))]

    def min_chance(cost: float) -> float:
        return min(3 * (cost + row) / (1 + 2 * (cost + row)), 0.9)

    def reading_time(model: Any) -> float:
        return step_cost(model, backend_of(model).traits.typical_rates._replace(operation=0)).fixed

    if isinstance(chain, Chain) and chain.policy and not isinstance(chain.guesser, HeadGuesser):
        guesser, cost = chain.guesser, search
        if isinstance(guesser, EarlyExitGuesser):
            cost = guesser.model.module.config.decoder_layers / target.module.config.decoder_layers
        elif isinstance(guesser, ModelGuesser):
            cost = 1.3 * reading_time(guesser.model) / reading_time(target)
        elif isinstance(guesser, SelfGuesser):
            each = guesser.step_bytes / target.module.config.step_parameters
            rates = traits.typical_rates
            cost = step_cost(guesser.model, rates, each)(1) / step_cost(target, rates)(1)
        chain = chain.replace(min_chance=min_chance(cost))
    if isinstance(drafter, ChainWithLookup):
        return drafter.replace(chain=chain, min_chance=min_chance(search))
    return chain


def was_begun_under_any_name(output: Path) -> bool:
    """For a name that `generate` refuses today: whether an earlier release left it unfinished."""
    return work_folder(output).is_dir()
