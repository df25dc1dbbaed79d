"""Several samples of one prompt, each as a request with a seed of its own."""

import collections
import dataclasses
import hashlib
from collections.abc import Iterable, Iterator

from spec_jax.text.options import Options
from spec_jax.text.result import Result


def each_draw(options: Options) -> list[Options]:
    """The first keeps the seed, so asking for more samples changes none of the earlier ones."""
    if options.beams:  # One search gives all its sequences.
        return [options]

    def later(number: int) -> Options:
        # A hash, since seed + 1 would give the samples of the next seed.
        digest = hashlib.blake2b(f"{options.seed} {number}".encode(), digest_size=8).digest()
        return dataclasses.replace(options, seed=int.from_bytes(digest))

    return [options, *map(later, range(1, options.num_return_sequences))]


def by_prompt(
    results: Iterable[tuple[int, Result]], count: int
) -> Iterator[tuple[int, list[Result]]]:
    """Gathers each prompt's `count` results, which are numbered and come in any order."""
    gathered = collections.defaultdict[int, dict[int, Result]](dict)
    for number, result in results:
        index, place = divmod(number, count)
        gathered[index][place] = result
        if len(gathered[index]) == count:
            own = gathered.pop(index)
            yield index, [own[n] for n in range(count)]
