"""The examples of a run: from a prompt file, a seqio task or mixture, or TFRecord files."""

import dataclasses
import itertools
import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from spec_jax.data.examples import Download, Example, Examples, bleu
from spec_jax.data.prompt_files import read_prompts
from spec_jax.data.prompt_records import FileFormat
from spec_jax.errors import InputError, locating
from spec_jax.limits import MAX_PROMPT_TOKENS, check_whole_number
from spec_jax.spool import Spool
from spec_jax.text.prompts import PromptEncoder, PromptIds, warn_of_unknown_characters

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Data(FileFormat):
    """Where examples come from. `input` comes before `tfrecords`, and those before `task`.

    The fields of a `FileFormat` describe `input`.
    """

    input: str | None = None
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

    def read(self, shard_id: int = 0, num_shards: int = 1) -> list[Examples]:
        """One set for each task."""
        if self.input:
            shard = itertools.islice(
                read_prompts(self.input, self), shard_id, self.limit, num_shards
            )
            examples = Spool(
                Example.of_text(each.prompt, each.target, each.place(self.input), each.others)
                for each in shard
            )
            return [Examples(Path(self.input).stem, examples, bleu)]
        seqio_data = _import_seqio_data()
        reader = seqio_data.read_tfrecords if self.tfrecords else seqio_data.read_tasks
        return reader(self, shard_id, num_shards)

    def downloads(self) -> list[Download]:
        """What `read` would have TensorFlow Datasets fetch. This fetches none of it."""
        if self.input or self.tfrecords:
            return []
        return list(_import_seqio_data().find_downloads(self))

    def examples(self) -> list[Example]:
        return [example for task in self.read() for example in task.examples]

    def encode(self, examples: Iterable[Example], encoder: PromptEncoder) -> Spool[PromptIds]:
        """Every prompt's ids, or an error that says which is at fault."""
        longest = self.feature_lengths["inputs"] if self.feature_lengths else MAX_PROMPT_TOKENS

        def encode(example: Example) -> PromptIds:
            with locating(example.place):
                ids = encoder.encode(example.prompt, self.cut_to)
                if len(ids) > longest:
                    raise InputError(
                        f"the input has {len(ids)} tokens and the feature length is {longest}; "
                        f"raise that, or bind spec_jax.data.cut_to = {longest}"
                    )
            text = example.shown.get("inputs_pretokenized")
            if isinstance(text, str) and not isinstance(example.prompt, str):  # A task's own ids.
                ids.unknown_characters = encoder.spelling.unknown_characters(text, ids)
            return ids

        prompts = Spool(map(encode, examples))
        lengths = self.cut_to, encoder.options.truncate_to, longest
        if full := sum(len(prompt) in lengths for prompt in prompts):
            log.warning(
                "%d of %d inputs were cut to, or just fill, their length", full, len(prompts)
            )
        warn_of_unknown_characters("inputs", (ids.unknown_characters for ids in prompts))
        return prompts


def _import_seqio_data() -> ModuleType:
    try:
        from spec_jax.data import seqio_data
    except ModuleNotFoundError as error:
        raise InputError(
            f'tasks and TFRecord files need {error.name}: pip install ".[seqio]"'
        ) from error
    return seqio_data
