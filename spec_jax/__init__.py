"""Lossless speculative decoding in JAX.

Names are imported on first use, so that the command line can answer before JAX has loaded.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from spec_jax.errors import DecodingError, InputError
from spec_jax.moved import MovedModules

if TYPE_CHECKING:
    from spec_jax.core.drafting import draft_scan
    from spec_jax.core.loop import decode, verify_step
    from spec_jax.loading.prepared import load
    from spec_jax.text.decoder import Decoder
    from spec_jax.text.result import Result, Stats

__version__ = "0.1.0"
__all__ = [
    "Decoder",
    "DecodingError",
    "InputError",
    "Result",
    "Stats",
    "decode",
    "draft_scan",
    "load",
    "verify_step",
]

_HOMES = {
    "Decoder": "text.decoder",
    "Result": "text.result",
    "Stats": "text.result",
    "decode": "core.loop",
    "draft_scan": "core.drafting",
    "load": "loading.prepared",
    "verify_step": "core.loop",
}

sys.meta_path.append(MovedModules())


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'spec_jax' has no attribute {name!r}")
    return getattr(importlib.import_module(f"spec_jax.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
