"""What depends on a text's script: whether it has spaces, and where a line may end."""

import re
import unicodedata
from collections.abc import Iterable

# Thai and Lao, Tibetan, Myanmar, Khmer, and Chinese and Japanese with their punctuation.
UNSPACED = re.compile(
    "[\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u2e80-\u30ff\u3400-\u9fff\uf900-\ufaff\uff00-\uff9f"
    "\U00020000-\U0003ffff]"
)
FULL_WIDTH = ("W", "F")


def can_break(before: str, after: str) -> bool:
    """Whether a line may end between these two pieces of text."""
    if not after or unicodedata.category(after[0]).startswith("M"):  # A mark stays on its letter.
        return False
    return after[0].isspace() or bool(UNSPACED.search(before[-1:] + after[0]))


def width(text: str) -> int:
    """In columns. A Chinese character takes two."""
    return len(text) + sum(unicodedata.east_asian_width(each) in FULL_WIDTH for each in text)


def space_between(before: str, after: str) -> str:
    """A space, or nothing in Chinese and Japanese."""
    edges = before[-1:] + after[:1]
    is_tight = all(UNSPACED.match(each) and width(each) == 2 for each in edges)
    return "" if is_tight or len(edges) < 2 else " "


def joined(texts: Iterable[str]) -> str:
    whole = ""
    for text in texts:
        whole += space_between(whole, text) + text
    return whole
