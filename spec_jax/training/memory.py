"""Makes a run's batches fit in memory before its first step, by the compiler's own count."""

import logging
from collections.abc import Callable

import jax
from jax.sharding import Mesh

from spec_jax.errors import InputError
from spec_jax.hardware.memory import describe_room, device_bytes
from spec_jax.training.batches import Batch, Batches

log = logging.getLogger(__name__)

USABLE_SHARE = 0.85  # Of a device's memory. The rest is for the runtime.


def fit_batches(
    batches: Batches, lower: Callable[[Batch], jax.stages.Lowered], mesh: Mesh | None
) -> None:
    """Shrinks the batches of the longest groups until `lower`'s program fits for each."""
    room, least = USABLE_SHARE * device_bytes(), 1 if mesh is None else mesh.shape["data"]
    for group in reversed(range(len(batches.sizes))):
        usual = size = batches.sizes[group]
        while (needed := peak_bytes(lower(batch := batches.of_group(group, [0])))) > room:
            lengths = batch.prompts.ids.shape[1], batch.answers.ids.shape[1]
            if size <= least:
                raise InputError(
                    f"training on a prompt of {lengths[0]} tokens and an answer of {lengths[1]} "
                    f"needs {needed / 1e9:.1f} GB and some to spare, and "
                    f"{describe_room(device_bytes())}; "
                    "shorten the longest prompts with --cut_to, or lower --max_new_tokens"
                )
            size = max(int(size * room / needed) // least, 1) * least
            batches.resize(group, size)
        if size == usual:  # The shorter groups then fit too.
            return
        log.warning("Prompts of up to %d tokens go in batches of %d, to fit.", lengths[0], size)


def peak_bytes(program: jax.stages.Lowered) -> int:
    """0 where the compiler does not say."""
    if (sizes := program.compile().memory_analysis()) is None:
        return 0
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return int(held + sizes.temp_size_in_bytes)
