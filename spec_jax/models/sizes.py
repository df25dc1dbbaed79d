"""What a model's weights take in memory, and what a decoding step therefore costs."""

import math
from typing import Any

import jax
from flax import traverse_util

from spec_jax.hardware.backend import Storage
from spec_jax.hardware.choice import MATRICES
from spec_jax.hardware.costs import OPERATIONS_PER_LAYER, PassCost, Rates
from spec_jax.hardware.kernel.panels import PANEL, panel_bytes
from spec_jax.models.config import STEP_MATRIX, Config
from spec_jax.models.linen import LinenModel

EMBEDDING = "token_embedder/embedding"


def step_matrices(config: Config) -> list[str]:
    """The parameters that every decoding step multiplies by."""
    names = list(filter(STEP_MATRIX.fullmatch, config.parameter_shapes()))
    return [*names, EMBEDDING] if config.tied else names


def placed_bytes(name: str, shape: tuple[int, ...], storage: Storage) -> int:
    """The most that a backend takes for a parameter, with the kernel's padding and any scales."""
    if (leaf := name.rpartition("/")[2]) not in MATRICES:
        return 4 * math.prod(shape)
    outputs, inputs = shape if leaf == "embedding" else shape[::-1]
    values = math.ceil(outputs / PANEL) * panel_bytes(inputs, storage)
    return values + 4 * outputs * (storage == "int8")


def weight_bytes(model: LinenModel) -> float:
    """The bytes of a weight on average, whether it is resident or offloaded."""
    count = sum(map(math.prod, model.module.config.parameter_shapes().values()))
    parts = traverse_util.flatten_dict(model.params).values()
    return float(sum(_offloaded_bytes(part) or _held_bytes(part) for part in parts) / count)


def config_of(model: object) -> Config | None:
    """None for a caller's own model."""
    config = getattr(getattr(model, "module", None), "config", None)
    return config if isinstance(config, Config) else None


def offloaded_step_bytes(model: LinenModel) -> int:
    """What every decoding step must fetch."""
    parts = traverse_util.flatten_dict(model.params, sep="/")
    return sum(
        _offloaded_bytes(part) for name, part in parts.items() if STEP_MATRIX.fullmatch(name)
    )


def any_offloaded(model: LinenModel) -> Any:
    """One of its matrices that is on disk or on the host, or None if all are resident."""
    return next(filter(_offloaded_bytes, traverse_util.flatten_dict(model.params).values()), None)


def step_cost(
    model: LinenModel,
    rates: Rates,
    each_weight: float | None = None,
    operations: int = OPERATIONS_PER_LAYER,
) -> PassCost:
    """The time of a pass of the model's decoder.

    Args:
        model: One of ours.
        rates: The machine's.
        each_weight: In bytes, for a model whose parameters are not all its own.
        operations: Those that each layer starts.
    """
    config = model.module.config
    weights, each_weight = config.step_parameters, each_weight or weight_bytes(model)
    rates, size = rates.for_weights(each_weight), weights * each_weight
    operations *= config.decoder_layers
    return PassCost.of(rates, weights, size, operations, offloaded_step_bytes(model))


def _held_bytes(part: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(part))


def _offloaded_bytes(part: Any) -> int:
    return int(getattr(part, "offloaded_bytes", 0))


def bytes_of(tree: Any) -> int:
    """What its arrays take on one device. One that occurs twice counts once."""

    def on_one_device(array: Any) -> int:
        sharding = getattr(array, "sharding", None)
        if getattr(sharding, "memory_kind", None) == "pinned_host":
            return 0
        shape = array.shape if sharding is None else sharding.shard_shape(array.shape)
        return int(math.prod(shape) * array.dtype.itemsize)

    arrays = {id(leaf): leaf for leaf in jax.tree.leaves(tree) if hasattr(leaf, "dtype")}
    return sum(map(on_one_device, arrays.values()))
