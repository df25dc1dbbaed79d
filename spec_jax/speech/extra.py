"""The packages that only the audio extra installs."""

import importlib
from typing import Any

from spec_jax.errors import InputError


def import_extra(name: str, otherwise: str = "") -> Any:
    """`otherwise` ends the error's message, with a way to do without the package."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        message = f'{name} comes with the audio extra: pip install ".[audio]"{otherwise}'
        raise InputError(message) from None
