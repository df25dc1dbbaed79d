"""Published figures of TPU chips and NVIDIA cards, and the shapes of their slices."""

from typing import NamedTuple

from spec_jax.errors import InputError
from spec_jax.hardware.costs import Rates
from spec_jax.hardware.memory import GPU_MEMORY_SHARE

GIB = 2**30
FLOAT32_PASSES = 6  # Of a TPU's bfloat16 matrix unit, for one product at the highest precision.
# Assumed: what a device takes to start a kernel after the one before it, beside the kernel's work.
KERNEL_SECONDS = 2e-6


class Card(NamedTuple):
    """What XLA's compiler needs to know of a GPU, beside its memory."""

    compute_capability: str
    multiprocessors: int
    shared_memory: int  # The KiB in each of those.
    threads: int  # The most that each holds at once.
    cache: int  # The MiB of level 2.
    gigahertz: float
    float32_flops: float


class Chip(NamedTuple):
    """Its memory and its rates are those of each device that JAX sees in it."""

    name: str
    memory: float  # The bytes that JAX offers by default.
    bandwidth: float  # Bytes a second.
    flops: float  # In bfloat16.
    cores: int  # What the number in a slice's name counts, for each chip.
    host_bandwidth: float = 16e9  # Of PCIe, from the host's memory.
    card: Card | None = None  # None for a TPU.
    devices: int = 1

    @property
    def is_megacore(self) -> bool:
        """Whether its two cores make one device."""
        return self.cores > self.devices

    def rates(self, storage: str) -> Rates:
        """In place of those that would be measured on it, for weights of this type."""
        float32 = self.card.float32_flops if self.card else self.flops / FLOAT32_PASSES
        flops = float32 if storage == "float32" else self.flops
        return Rates(self.bandwidth, flops / 2, KERNEL_SECONDS, self.host_bandwidth)

    # With these two, a chip stands in for a device when `hardware.choice` picks the types.
    @property
    def platform(self) -> str:
        return "gpu" if self.card else "tpu"

    @property
    def compute_capability(self) -> str | None:
        return self.card.compute_capability if self.card else None


def _gpu(name: str, gib: float, bandwidth: float, flops: float, pcie: float, card: Card) -> Chip:
    return Chip(name, GPU_MEMORY_SHARE * gib * GIB, bandwidth, flops, 1, pcie, card)


CHIPS = {
    chip.name: chip
    for chip in (
        # Half of a chip's 32 GiB, 900 GB/s and 123 TFLOP/s.
        Chip("v3", 16 * GIB, 0.45e12, 61.5e12, 2, devices=2),
        Chip("v4", 32 * GIB, 1.2e12, 275e12, 2),
        Chip("v5e", 16 * GIB, 0.819e12, 197e12, 1),
        Chip("v5p", 95 * GIB, 2.765e12, 459e12, 2),
        Chip("v6e", 32 * GIB, 1.64e12, 918e12, 1, 32e9),
        _gpu("h100", 80, 3.35e12, 989e12, 64e9, Card("9.0", 132, 228, 2048, 50, 1.98, 67e12)),
        _gpu("a100", 40, 1.555e12, 312e12, 32e9, Card("8.0", 108, 164, 2048, 40, 1.41, 19.5e12)),
        _gpu("l4", 22.5, 0.3e12, 121e12, 32e9, Card("8.9", 58, 100, 1536, 48, 2.04, 30.3e12)),
        # It has no bfloat16 units, so every product is float32.
        _gpu("t4", 15, 0.32e12, 8.1e12, 16e9, Card("7.5", 40, 64, 1024, 4, 1.59, 8.1e12)),
    )
}
ALIASES = {"v5litepod": "v5e"}  # Cloud TPU's name for a v5e slice.
# By the number of chips. One chip is compiled for as a part of the smallest slice.
SOLID = {
    **{1: "2x2x1", 4: "2x2x1", 8: "2x2x2", 16: "2x2x4", 32: "2x4x4", 64: "4x4x4", 128: "4x4x8"},
    **{256: "4x8x8", 512: "8x8x8", 1024: "8x8x16", 2048: "8x16x16"},
}
FLAT = {1: "2x2", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}
V3 = {chips: shape for chips, shape in FLAT.items() if chips != 8} | {512: "16x32", 1024: "32x32"}
CARDS = {count: f"1x1x{count}" for count in (1, 2, 4, 8)}  # In one host.


class Slice(NamedTuple):
    name: str
    chip: Chip
    chips: int

    @classmethod
    def named(cls, name: str) -> "Slice":
        """One chip ("v4"), a slice as Cloud TPU spells it ("v4-8"), or some cards ("h100-2")."""
        kind = name.partition("-")[0]
        if (chip := CHIPS.get(ALIASES.get(kind, kind))) is None:
            kinds = ", ".join([*CHIPS, *ALIASES])
            raise InputError(f"unknown chip {name!r}; use {kinds}, or a slice like v4-8")
        sizes = {kind: 1} | {f"{kind}-{n * chip.cores}": n for n in _topologies(chip)}
        if name not in sizes:
            raise InputError(f"unknown slice {name!r}; use one of {', '.join(sizes)}")
        return cls(name, chip, sizes[name])

    @property
    def devices(self) -> int:
        return self.chips * self.chip.devices

    @property
    def topology(self) -> str:
        return _topologies(self.chip)[self.chips]


def _topologies(chip: Chip) -> dict[int, str]:
    return CARDS if chip.card else SOLID if chip.is_megacore else V3 if chip.name == "v3" else FLAT
