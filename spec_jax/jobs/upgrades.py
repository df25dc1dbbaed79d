"""Brings what earlier releases stored into today's form, as it is opened.

The rest of `jobs` knows only today's form. To change that form, raise `FORMAT_VERSION` and add a
step to `upgrade_manifest`. The file itself is rewritten when its run is next carried on. `--help`
imports this module, so a step that needs JAX has its own, as `upgrade_drafter` does.
"""

from pathlib import Path
from typing import Any

from spec_jax.durable import work_folder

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
        settings["spec_jax.transcribe.vad_filter"] = UNKNOWN  # There was no voice detector yet.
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


def was_begun_under_any_name(output: Path) -> bool:
    """For a name that `generate` refuses today: whether an earlier release left it unfinished."""
    return work_folder(output).is_dir()
