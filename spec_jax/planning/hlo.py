"""Reads the text of a compiled program: its loops, and the kernels that a GPU launches in them."""

import re
from collections.abc import Iterator
from typing import NamedTuple

COMPUTATION = re.compile(r"^(?:ENTRY )?%([\w.-]+) [^\n]*\{$(.*?)^\}", re.MULTILINE | re.DOTALL)
INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%([\w.-]+) = (.*?) ([a-z][\w-]*)\((.*)$", re.MULTILINE)
# These only name or regroup buffers. A loop's kernels are those of its body.
NO_KERNEL = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "while", "call"}


class Instruction(NamedTuple):
    name: str
    type: str  # Such as "bf16[6,512,64]{2,1,0}".
    operation: str
    rest: str  # Its operands and attributes.

    @property
    def trips(self) -> int | None:
        """How often a loop runs, if the compiler knows."""
        found = re.search(r'"known_trip_count":\{"n":"(\d+)"', self.rest)
        return int(found[1]) if found else None


class Program:
    """The optimised HLO that `compiled.as_text()` returns."""

    def __init__(self, text: str) -> None:
        self._computations = {
            name: [Instruction(*parts) for parts in INSTRUCTION.findall(body)]
            for name, body in COMPUTATION.findall(text)
        }

    @property
    def instructions(self) -> list[Instruction]:
        return [each for body in self._computations.values() for each in body]

    @property
    def loops(self) -> list[Instruction]:
        return [each for each in self.instructions if each.operation == "while"]

    def inside(self, caller: Instruction) -> Iterator[Instruction]:
        """All that a loop, a call or a fusion runs, at any depth."""
        for name in re.findall(r"%([\w.-]+)", caller.rest):
            for each in self._computations.get(name, ()):
                yield each
                yield from self.inside(each)

    def kernels(self, loop: Instruction) -> list[Instruction]:
        """Those of one turn of a loop. An inner loop's are repeated for each of its turns."""
        body = re.findall(r"(?:body|to_apply)=%([\w.-]+)", loop.rest)[0]
        launched = []
        for each in self._computations[body]:
            if each.operation in ("while", "call"):
                launched += self.kernels(each) * (each.trips or 1)
            elif each.operation not in NO_KERNEL:
                launched.append(each)
        return launched

    @property
    def round(self) -> Instruction:
        """A generation's loop over rounds. Any other loop of unknown length reads the prompt."""
        unknown = [loop for loop in self.loops if loop.trips is None]
        return next(loop for loop in unknown if "/rounds/while" in loop.rest)

    def kernel_counts(self) -> tuple[int, int]:
        """Of a generation: the kernels of a step of the draft, and the others of a round."""
        drafting = [loop for loop in self.loops if '/draft_steps/while"' in loop.rest]
        in_steps = sum(len(self.kernels(loop)) * (loop.trips or 1) for loop in drafting)
        step = max((len(self.kernels(loop)) for loop in drafting), default=0)
        return step, len(self.kernels(self.round)) - in_steps
