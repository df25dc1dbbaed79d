"""The examples of a run: from a prompt file, a seqio task or mixture, or TFRecord files."""

import dataclasses
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from spec_jax.data.examples import Example, Examples, bleu
from spec_jax.data.prompt_files import read_prompts
from spec_jax.errors import InputError
from spec_jax.limits import MAX_PROMPT_TOKENS, check_whole_number
from spec_jax.text.prompts import PromptEncoder

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Data:
    """Where examples come from. `input` comes before `tfrecords`, and those before `task`."""

    input: str | None = None
    field: str | None = None
    tfrecords: str | Sequence[str] | None = None
    tfrecord_type: str = "tfrecord"
    inputs_key: str = "inputs"
    targets_key: str | None = None
    task: str | None = None
    module: str | None = None  # Registers the task when it is imported.
    split: str = "test"
    tfds_data_dir: str | None = None
    feature_lengths: Mapping[str, int] | None = None  # Longer inputs are refused.
    cut_to: int | None = None  # Or cut to this many tokens, keeping their end token.
    limit: int | None = None

    def __post_init__(self) -> None:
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

    def decoding_defaults(self) -> dict[str, int]:
        lengths = self.feature_lengths or {}
        return {"max_new_tokens": lengths["targets"]} if "targets" in lengths else {}

    def read(self, shard_id: int = 0, num_shards: int = 1) -> list[Examples]:
        """One set for each task."""
        if self.input:
            records = read_prompts(self.input, self.field)[: self.limit]
            examples = [Example.of_text(r.prompt, r.target, r.place(self.input)) for r in records]
            return [Examples(Path(self.input).stem, examples[shard_id::num_shards], bleu)]
        os.environ.setdefault("NO_GCE_CHECK", "true")  # Or TensorFlow seeks a metadata server.
        try:
            from spec_jax.data import seqio_data
        except ModuleNotFoundError as error:
            raise InputError(
                f'tasks and TFRecord files need {error.name}: pip install ".[seqio]"'
            ) from error
        reader = seqio_data.read_tfrecords if self.tfrecords else seqio_data.read_tasks
        return reader(self, shard_id, num_shards)

    def examples(self) -> list[Example]:
        return [example for task in self.read() for example in task.examples]

    def encode(self, examples: Sequence[Example], encoder: PromptEncoder) -> list[list[int]]:
        """Every prompt's ids, or an error that says which is at fault."""
        longest = self.feature_lengths["inputs"] if self.feature_lengths else MAX_PROMPT_TOKENS
        prompts = []
        for example in examples:
            try:
                prompts.append(encoder.encode(example.prompt, self.cut_to))
            except InputError as error:
                raise InputError(f"{example.place}: {error}") from None
            if len(prompts[-1]) > longest:
                raise InputError(
                    f"{example.place}: the input has {len(prompts[-1])} tokens and the feature "
                    f"length is {longest}; raise that, or bind spec_jax.data.cut_to = {longest}"
                )
        if full := sum(len(prompt) in (self.cut_to, longest) for prompt in prompts):
            log.warning(
                "%d of %d inputs were cut to, or just fill, their length", full, len(prompts)
            )
        return prompts
