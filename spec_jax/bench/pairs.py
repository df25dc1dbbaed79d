"""Which public models to use on the device at hand."""

import jax

from spec_jax.hardware.choice import has_bfloat16, on_cpu
from spec_jax.hardware.memory import device_bytes

# Each target and its draft, by the gigabytes that they need at two bytes a weight. These are the
# original T5s, which were all trained on the paper's two tasks. The small Flan-T5 is a poor guesser
# for the large ones, and T5 v1.1 was trained on neither task.
PAIRS = {
    8: ("google-t5/t5-3b", "google-t5/t5-small"),
    3: ("google-t5/t5-large", "google-t5/t5-small"),
    0: ("google-t5/t5-base", "google-t5/t5-small"),
}


def fitting_pair() -> tuple[str, str]:
    """The largest target that fits one device, and its draft."""
    # On a CPU, more than t5-large is too slow to wait for.
    memory = min(device_bytes() / 2, 4e9) if on_cpu() else device_bytes()
    if not has_bfloat16(jax.local_devices()[0]):  # As on a T4, which holds float32.
        memory /= 2
    return next(pair for needed, pair in PAIRS.items() if needed * 1e9 <= memory)
