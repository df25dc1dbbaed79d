"""The packages that only the audio extra installs."""

import importlib
from typing import Any

from spec_jax.errors import InputError


def import_extra(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        raise InputError(f'{name} comes with the audio extra: pip install ".[audio]"') from None
