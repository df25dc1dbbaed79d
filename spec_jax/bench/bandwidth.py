"""How fast the device reads its memory, or its disk, which bounds every decoding step."""

from typing import Any

import jax

from spec_jax.hardware.kernel.on_disk import OnDisk, disk_rate
from spec_jax.hardware.rates import measured_rates
from spec_jax.hardware.xla import XlaBackend
from spec_jax.models.linen import LinenModel
from spec_jax.models.sizes import any_offloaded, offloaded_step_bytes
from spec_jax.planning.chips import CHIPS

# Bytes a second, by a part of the device's name.
PUBLISHED = {
    "TPU v3": CHIPS["v3"].bandwidth,
    "TPU v4": CHIPS["v4"].bandwidth,
    "TPU v5 lite": CHIPS["v5e"].bandwidth,
    "TPU v5": CHIPS["v5p"].bandwidth,
    "TPU v6": CHIPS["v6e"].bandwidth,
    "H100 80GB HBM3": CHIPS["h100"].bandwidth,
    "H200": 4.8e12,
}
DISK_PROBE_BYTES = 4e9


def device_bandwidth() -> dict[str, Any]:
    """For a report: the rate of the device's memory, and whether it was published or measured."""
    kind = jax.devices()[0].device_kind
    if rate := next((rate for name, rate in PUBLISHED.items() if name in kind), None):
        return {"bytes_per_second": rate, "source": "published"}
    return {"bytes_per_second": measured_rates(XlaBackend()).memory, "source": "measured"}


def describe_offloading(target: LinenModel) -> dict[str, Any]:
    """For a report: what a step fetches and, if that is from disk, the disk's own rate."""
    if not (fetched := offloaded_step_bytes(target)):
        return {}
    part = any_offloaded(target)
    rate = disk_rate(part.path, DISK_PROBE_BYTES) if isinstance(part, OnDisk) else None
    return {"offloaded_step_bytes": fetched, "disk_bytes_per_second": rate}
