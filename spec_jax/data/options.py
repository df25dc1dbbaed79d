"""The options that say where a run's examples come from, checked."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from spec_jax.data.prompt_records import FileFormat
from spec_jax.errors import InputError
from spec_jax.limits import MAX_PROMPT_TOKENS, check_whole_number


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataOptions(FileFormat):
    """Where examples come from. `input` comes before `tfrecords`, and those before `task`.

    The fields of a `FileFormat` describe `input`.
    """

    input: str | None = None
    tfrecords: str | Sequence[str] | None = None
    tfrecord_type: str = "tfrecord"
    inputs_key: str = "inputs"
    targets_key: str | None = None
    task: Any = None  # The name of a seqio task or mixture, or the object itself.
    module: str | None = None  # Registers the task when it is imported.
    split: str = "test"
    use_cached: bool = False  # Read what seqio has cached of the task.
    seed: int | None = 0  # For the task's preprocessors.
    # Those that a record repeats, or "all". By default, the texts that were tokenized.
    shown_features: Sequence[str] | None = None
    vocabularies: Sequence[Any] = ()  # A T5X model's, which must be the same as the task's.
    tfds_data_dir: str | None = None
    feature_lengths: Mapping[str, int] | None = None  # Longer inputs are refused.
    cut_to: int | None = None  # Or cut to this many tokens, keeping their end token.
    trim: bool = False  # Or have seqio cut a task's features, as T5X does, end token and all.
    limit: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.input or self.tfrecords or self.task):
            raise InputError(
                "there are no prompts: give --input, or bind INPUT_FILE, "
                "MIXTURE_OR_TASK_NAME or TF_EXAMPLE_FILE_PATHS"
            )
        lengths = self.feature_lengths
        if lengths is not None and not (isinstance(lengths, Mapping) and "inputs" in lengths):
            raise InputError(
                f"feature lengths look like {{'inputs': 512, 'targets': 128}}, not {lengths!r}"
            )
        for name, value in (lengths or {}).items():
            check_whole_number(f"the length of {name}", value, 1, 2**31)
        if self.cut_to is not None:
            check_whole_number("cut_to", self.cut_to, 2, MAX_PROMPT_TOKENS)
        if self.limit is not None:
            check_whole_number("limit", self.limit, 1, 2**31)

    def decoding_defaults(self) -> dict[str, Any]:
        lengths = self.feature_lengths or {}
        return {"max_new_tokens": lengths["targets"]} if "targets" in lengths else {}
