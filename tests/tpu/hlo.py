"""Reads a compiled program's text."""

import re

from spec_jax.planning.hlo import Program

ON_CHIP = re.compile(r"S\([13]\)")  # The vector and common memories.
HOST = {"send", "recv", "infeed", "outfeed"}


def loop_instructions(text):
    """The type and operation of everything that runs inside a while loop."""
    program = Program(text)
    return [(each.type, each.operation) for loop in program.loops for each in program.inside(loop)]


def copied_sizes(instructions):
    """The sorted dimensions, without ones, of each array that is copied or transposed. Moves to and
    from the chip's own memories are how the compiler stages its reading, and do not count."""
    return {
        sizes(map(int, re.findall(r"\d+", re.search(r"\[(.*?)\]", kind)[1])))
        for kind, operation in instructions
        if "bf16[" in kind  # Weights and caches. A block's float32 scores can have a cache's sizes.
        and (
            operation in ("copy", "transpose")
            or (operation == "copy-start" and not ON_CHIP.search(kind))
        )
    }


def sizes(shape):
    return tuple(sorted(size for size in shape if size > 1))
