"""Text on its way to a terminal."""

import os
import re
import sys
from typing import Any

from spec_jax.errors import naming

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Spells out control characters, which a terminal would obey. Tabs and newlines stay."""
    return CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def show(text: str, end: str = "\n") -> None:
    """Prints a model's `text` at once, as `printable` if standard output is a terminal."""
    with naming("standard output"):
        print(printable(text) if sys.stdout.isatty() else text, end=end, flush=True)


def show_rounds(rounds: Any) -> None:
    """Prints a result's `rounds`: in colours on a terminal, and otherwise in brackets."""
    print(rounds.for_terminal(sys.stdout.isatty() and not os.environ.get("NO_COLOR")), flush=True)
