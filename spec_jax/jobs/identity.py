"""What a decoding run's records depend on, in the form that its manifest holds."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

from spec_jax.jobs.manifest import Manifest
from spec_jax.loading.drafts import Draft
from spec_jax.loading.loader import Loader
from spec_jax.loading.options import LoadOptions
from spec_jax.text.options import Options

TARGET_DIGEST, DRAFT_DIGEST = "the target's digest", "the draft's digest"
# These say only where something is. Models and data are known by their content, so they may move.
PLACES = ("output_dir", "target", "draft", "tokenizer", "revision", "draft_revision")
CACHES = ("prefix_cache", "prompt_cache_key")  # These change no record either.


def decoding_identity(loader: Loader, options: Options, stored: Manifest) -> dict[str, Any]:
    """All but the prompts. `stored` is the manifest that it will be compared with."""
    draft, recorded = loader.draft, stored.settings.get
    return settings_of(load=loader.options, generate=options) | {
        TARGET_DIGEST: loader.target.digest(recorded(TARGET_DIGEST)),
        DRAFT_DIGEST: draft.digest(recorded(DRAFT_DIGEST)) if isinstance(draft, Draft) else None,
    }


def default_settings() -> dict[str, Any]:
    return settings_of(load=LoadOptions(""), generate=Options())


def settings_of(**bound: Any) -> dict[str, Any]:
    """The fields of each dataclass, under their names in gin."""
    return {
        f"spec_jax.{name}.{key}": as_gin(value) if callable(value) else value
        for name, fields in bound.items()
        for key, value in vars(fields).items()
        if key not in PLACES + CACHES
    }


def as_gin(value: Any) -> str:
    return f"@{value.__module__}.{value.__name__}" if callable(value) else repr(value)


def digest(*lists: Iterable[Any]) -> str:
    """The hash of `json.dumps(lists)`, made an item at a time. Stored runs hold it."""
    hashed = hashlib.sha256()
    for number, items in enumerate(lists):
        hashed.update(b", [" if number else b"[[")
        for index, item in enumerate(items):
            hashed.update(f"{', ' if index else ''}{json.dumps(item)}".encode())
        hashed.update(b"]")
    hashed.update(b"]")
    return hashed.hexdigest()[:16]
