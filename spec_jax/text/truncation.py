"""Cutting a prompt as transformers' `truncation=True` does."""

from spec_jax.errors import InputError
from spec_jax.text.tokenizer import Tokenizer


def wrapping(tokenizer: Tokenizer) -> tuple[int, int]:
    """How many special tokens it puts before a text, and how many after."""
    bare, whole = tokenizer.encode("a", bare=True), tokenizer.encode("a")
    before = next(n for n in range(len(whole) + 1) if whole[n : n + len(bare)] == bare)
    return before, len(whole) - len(bare) - before


def truncate(ids: list[int], limit: int, before: int, after: int, from_left: bool) -> list[int]:
    """Leaves `limit` ids, among them the `before` first and the `after` last."""
    if limit <= before + after:
        raise InputError(f"{limit} tokens hold only the prompt's special ones; cut it to more")
    start = before if from_left else limit - after
    return ids[:start] + ids[start + len(ids) - limit :]
