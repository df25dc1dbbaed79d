"""Devices that can be compiled for and not run on. Neither compiler needs its hardware."""

import importlib.util
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental import topologies

from spec_jax.planning.chips import Chip, Slice


def can_compile(chip: Chip) -> bool:
    """Whether the compiler for this chip is installed."""
    packages = ("jax_cuda12_plugin", "jax_cuda13_plugin") if chip.card else ("libtpu",)
    return any(map(importlib.util.find_spec, packages))


def absent_devices(hardware: Slice) -> Sequence[Any]:
    """All those of the slice."""
    chip = hardware.chip
    if chip.card:
        jax.devices()  # JAX finds its plug-ins when it first starts a backend.
        found = topologies.get_topology_desc(
            "", "cuda", target_config=_target_config(chip), topology=hardware.topology
        )
    else:
        solid = {"chip_config_name": "megacore", "wrap": (False,) * 3}
        found = topologies.get_topology_desc(
            platform="tpu",
            topology_name=f"{chip.name}:{hardware.topology}",
            chips_per_host_bounds=(2, 2, 1),
            num_slices=1,
            **solid if chip.is_megacore else {},
        )
    return list(found.devices)[: hardware.devices]


def _target_config(chip: Chip) -> str:
    """XLA's GpuTargetConfigProto as text. The plain numbers are the same for every card."""
    card = chip.card
    assert card is not None
    major, minor = card.compute_capability.split(".")
    reserved = 1024 * (int(major) >= 8)  # CUDA keeps this much shared memory from each block.
    device = {
        "core_count": card.multiprocessors,
        "fpus_per_core": round(card.float32_flops / 2e9 / card.gigahertz / card.multiprocessors),
        "clock_rate_ghz": card.gigahertz,
        "device_memory_size": int(chip.memory),
        "memory_bandwidth": int(chip.bandwidth),
        "l2_cache_size": card.cache * 2**20,
        "shared_memory_per_core": card.shared_memory * 1024,
        "shared_memory_per_block_optin": card.shared_memory * 1024 - reserved,
        "shared_memory_per_block": 48 * 1024,
        "threads_per_core_limit": card.threads,
        "threads_per_block_limit": 1024,
        "threads_per_warp": 32,
        "registers_per_core_limit": 2**16,
        "registers_per_block_limit": 2**16,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "cuda_compute_capability": f"{{ major: {major} minor: {minor} }}",
    }
    fields = " ".join(f"{name}: {value}" for name, value in device.items())
    return (
        f'gpu_device_info {{ {fields} }} device_description_str: "{chip.name}" '
        'platform_name: "CUDA" runtime_version { major: 12 minor: 9 } '
        "dnn_version_info { major: 9 minor: 7 }"
    )
