"""Prompts as transformers' tokenizers give them: `input_ids`, padded, with `attention_mask`."""

import itertools
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from spec_jax.errors import InputError

KEYS = ("input_ids", "attention_mask", "token_type_ids")


def take_prompts(prompts: Any, options: dict[str, Any]) -> tuple[Any, Any]:
    """The prompts and their mask, if any. It removes what it finds from `options`."""
    given = {key: options.pop(key) for key in KEYS if key in options}
    if isinstance(prompts, Mapping) and "input_ids" in prompts:
        prompts, given = None, dict(prompts) | given
    if (prompts is None) == (given.get("input_ids") is None):
        raise InputError("give the prompts once: as a string or a list of strings, or as input_ids")
    if given.get("token_type_ids") is not None and any(map(np.any, _listed(given[KEYS[2]]))):
        raise InputError("these models have no token types; leave token_type_ids out")
    return given["input_ids"] if prompts is None else prompts, given.get("attention_mask")


def is_one_row(ids: Any) -> bool:
    """Whether these are one prompt's ids, and not a list of prompts."""
    first = _listed(ids)[:1] if hasattr(ids, "tolist") or isinstance(ids, list | tuple) else []
    return bool(first) and isinstance(first[0], int)


def without_padding(rows: Any, mask: Any) -> list[list[int]]:
    rows, mask = _listed(rows), _listed(mask)
    shapes = [[len(row) if isinstance(row, list) else None for row in x] for x in (rows, mask)]
    if shapes[0] != shapes[1] or None in shapes[0]:
        raise InputError("attention_mask must go with ids, and have their shape")
    for index, flags in enumerate(mask):
        runs = [flag for flag, _ in itertools.groupby(flags)]
        if runs.count(1) != 1 or not set(runs) <= {0, 1}:
            raise InputError(
                f"attention_mask[{index}] must be one run of ones, with zeros only around it"
            )
    return [list(itertools.compress(row, flags)) for row, flags in zip(rows, mask, strict=True)]


def refuse_padding(prompts: Any, pads: Collection[int], may_wrap: bool) -> None:
    """Refuses rows of ids that have one length and look padded.

    Args:
        prompts: Any list of prompts.
        pads: The ids that people pad with.
        may_wrap: Whether one of them may also begin or end every prompt, as a start token does.
    """
    if not hasattr(prompts, "tolist") and not isinstance(prompts, list | tuple):
        return
    if not all(map(is_one_row, prompts)) or len({len(row) for row in prompts}) != 1:
        return
    rows = _listed(prompts)
    for id_, step in itertools.product(pads, (1, -1)):
        runs = {len(list(itertools.takewhile(id_.__eq__, row[::step]))) for row in rows}
        if runs != {0} and not (may_wrap and runs == {1}):
            raise InputError(
                f"these ids look padded with {id_}, which would be read as part of the prompts; "
                "give their attention_mask too (all ones, if nothing is padding)"
            )


def _listed(values: Any) -> Any:
    """From NumPy's, JAX's or PyTorch's arrays, or lists of them."""
    if hasattr(values, "tolist"):
        return values.tolist()
    return list(map(_listed, values)) if isinstance(values, list | tuple) else values
