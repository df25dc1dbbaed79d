"""Configurables that take the place of T5X's classes and functions when gin reads a T5X command.

gin resolves macros, scopes and references as it does for T5X. A stand-in does none of T5X's work.
It returns a `Call`, which holds the arguments that gin gave it.
"""

import dataclasses
import functools
import re
from collections.abc import Mapping
from typing import Any

import gin

from spec_jax.errors import InputError

INFER, WRITE = "t5x.infer.infer", "t5x.infer.write_inferences_to_file"
FILE_TASK = "t5x.infer.create_task_from_tfexample_file"
DATASET, RESTORE = "t5x.utils.DatasetConfig", "t5x.utils.RestoreCheckpointConfig"
MODEL, DECODER_PARAMS = "t5x.models.EncoderDecoderModel", "t5x.models.DecoderParams"
PREDICT, SCORE = f"{MODEL}.predict_batch_with_aux", f"{MODEL}.score_batch"
INPUT_VOCABULARY = "t5x.models.get_input_vocabulary"
OUTPUT_VOCABULARY = "t5x.models.get_output_vocabulary"
NETWORK, CONFIG = "t5x.examples.t5.network.Transformer", "t5x.examples.t5.network.T5Config"
BEAM_SEARCH, SAMPLE = "t5x.decoding.beam_search", "t5x.decoding.temperature_sample"

# What a run is made of, each with those of its arguments that cannot change the result.
UNDERSTOOD = {
    INFER: (
        *("partitioner", "checkpoint_period", "checkpoint_ds_iter", "use_orbax"),
        *("summarize_config_fn", "verify_matching_vocabs_fn", "fallback_init_rng"),
        "keep_aux_as_numpy",
    ),
    # t5x.infer never shuffles or packs, and it always trims.
    DATASET: (
        *("shuffle", "pack", "use_custom_packing_ops", "trim_output_features"),
        *("use_memory_cache", "num_prefetch_threads", "num_workers"),
    ),
    # t5x.infer reads the path as it is in any mode. Here a checkpoint that lacks a parameter is
    # refused, so nothing is ever made from scratch.
    RESTORE: ("mode", "strict", "fallback_to_scratch", "restore_dataset"),
    MODEL: ("optimizer_def", "z_loss", "label_smoothing", "loss_normalizing_factor"),
    # The checkpoint shows whether its layers are scanned. Attention's logits are always float32.
    CONFIG: ("dropout_rate", "remat_policy", "scan_layers", "float32_attention_logits"),
    # The model passes its own `num_decodes`, which takes precedence over a binding.
    BEAM_SEARCH: ("num_decodes",),
    SAMPLE: ("num_decodes",),
    **dict.fromkeys((WRITE, FILE_TASK, DECODER_PARAMS, PREDICT, SCORE, NETWORK), ()),
    **dict.fromkeys((INPUT_VOCABULARY, OUTPUT_VOCABULARY), ()),
}
# These only train a model, place it on devices, or log.
NO_EFFECT = re.compile(
    r"t5x\.(adafactor|optimizers|trainer|partitioning)\..*"
    r"|t5x\.utils\.(create_learning_rate_scheduler|(Save)?CheckpointConfig)"
    r"|t5x\.checkpoints\.SaveBestCheckpointer|t5x\.gin_utils\.get_gin_config_str"
    r"|t5x\.models\.EncoderDecoderModel\.(loss_fn|eval_fn)"
)
# T5X's own files register these, so a binding may name them without an import.
USUAL = (
    *UNDERSTOOD,
    *("t5x.partitioning.PjitPartitioner", "t5x.partitioning.standard_logical_axis_rules"),
    "t5x.adafactor.Adafactor",
)


@dataclasses.dataclass(frozen=True)
class Call:
    """A call that T5X would have made.

    Attributes:
        name: The full name of the class or function.
        arguments: Those that gin gave it.
        scope: The gin scope that it was made in.
    """

    name: str
    arguments: Mapping[str, Any]
    scope: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return f"@{self.name}()"


def is_t5x(module: str) -> bool:
    """In T5X's gin files, `__main__` is the program that reads them."""
    return module.partition(".")[0] in ("t5x", "__main__")


def full_name(imported: str) -> str:
    """Returns the one name by which a configurable is known here, given how it was imported."""
    name = re.sub(r"^__main__\.", "t5x.infer.", imported)
    return name.replace(".scalable_t5.network.", ".t5.network.")


def has_effect(name: str, argument: str) -> bool:
    """Whether a binding can change a run's result. Raises an InputError if that is not known."""
    if NO_EFFECT.fullmatch(name):
        return False
    if name in ("t5x.infer.evaluate", "t5x.infer.train"):
        raise InputError("this is for t5x.eval or t5x.train, and spec-jax replaces only t5x.infer")
    if name not in UNDERSTOOD:
        raise InputError(
            f"spec-jax cannot honour {name}.{argument}; remove the binding, or run T5X itself "
            "with the plug-in"
        )
    return argument not in UNDERSTOOD[name]


@functools.cache
def selector_of(name: str) -> str:
    """Registers the stand-in for this full name, and returns what gin knows it by."""

    def stand_in(**arguments: Any) -> Any:
        if name in (INPUT_VOCABULARY, OUTPUT_VOCABULARY):  # A `seqio.Feature` needs the real one.
            return arguments["model"].arguments[name.rpartition(".get_")[2]]
        return Call(name, arguments, tuple(gin.current_scope()))

    # With no dots, so that gin takes no selector for an abbreviation of it.
    selector = name.replace(".", "_")
    gin.external_configurable(stand_in, selector, module="stand_ins")
    return f"stand_ins.{selector}"
