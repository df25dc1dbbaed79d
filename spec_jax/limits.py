"""The largest of everything that is accepted. Beyond these, input is refused and never cut."""

import functools
import numbers
import re
from collections.abc import Callable
from typing import Any

from spec_jax.errors import InputError

MAX_LINE_CHARACTERS = 1_000_000  # In a line of a file, or in a prompt.
MAX_PROMPT_TOKENS = 8192
MAX_NEW_TOKENS = 16384
MAX_GAMMA = 64
MAX_TREE = 128
MAX_BEAMS = 64  # And samples of one prompt.
MAX_NGRAM = 64
MAX_BATCH_SIZE = 1024
MAX_SEED = 2**64 - 1
MAX_SAMPLE_ID = 2**32 - 1
MAX_STOP_CHARACTERS = 4096
MAX_BAD_WORDS = 4096  # Each of at most MAX_NGRAM tokens.
MAX_END_TOKENS = 64
MAX_SUPPRESSED_TOKENS = 2**18
MAX_BIASED_TOKENS = 1024
MAX_TOP_LOGPROBS = 20
MAX_GRAMMAR_CHARACTERS = 200_000  # In a JSON schema, a regular expression or a list of choices.


def check_whole_number(name: str, value: Any, least: int, most: int) -> int:
    """Returns it as Python's own number, since NumPy's are not JSON and can overflow."""
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not is_whole or not least <= int(value) <= most:
        raise InputError(f"{name} must be a whole number from {least} to {most}, not {value!r:.60}")
    return int(value)


def whole(least: int, most: int) -> Callable[[str, object], int]:
    """An option's check that it is a whole number in this range."""
    return functools.partial(check_whole_number, least=least, most=most)


def real(least: float, most: float, wording: str = "") -> Callable[[str, object], float]:
    """An option's check that it is a number in this range, which `wording` may describe."""

    def check(name: str, value: object) -> float:
        if isinstance(value, numbers.Real) and not isinstance(value, bool):
            # A NumPy float would round the bounds to its own type, where they may be infinite.
            number = int(value) if isinstance(value, numbers.Integral) else float(value)
            if least <= number <= most:
                return number
        wanted = wording or f"a number from {least:g} to {most:g}"
        raise InputError(f"{name} must be {wanted}, not {value!r:.60}")

    return check


def check_batch_size(batch_size: object) -> None:
    if batch_size is not None:
        check_whole_number("batch_size", batch_size, 1, MAX_BATCH_SIZE)


def check_gamma(gamma: object) -> None:
    if gamma != "auto":
        check_whole_number('gamma, unless "auto",', gamma, 1, MAX_GAMMA)


def check_tree(tree: object) -> None:
    if tree is not None:
        check_whole_number("tree", tree, 1, MAX_TREE)


def parse_size(name: str, size: object) -> int:
    """Bytes, from a number of them or from text such as "700MB" or "1.5 GiB"."""
    found = re.fullmatch(r"(\d{1,18}(?:\.\d*)?) ?(?:([kmgt])(i?))?b?", str(size).strip().lower())
    if found is None:
        raise InputError(f'{name} must be a size such as "700MB" or "8GiB", not {size!r}')
    base, power = 1024 if found[3] else 1000, 1 + "kmgt".index(found[2]) if found[2] else 0
    return round(float(found[1]) * int(base**power))
