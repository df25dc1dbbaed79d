"""The examples of a run: from a prompt file, a seqio task or mixture, or TFRecord files."""

import dataclasses
import itertools
import logging
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

from spec_jax.data.examples import Download, Example, Examples, bleu
from spec_jax.data.options import DataOptions
from spec_jax.data.prompt_files import read_prompts
from spec_jax.errors import InputError, locating
from spec_jax.limits import MAX_PROMPT_TOKENS
from spec_jax.progress import waiting
from spec_jax.spool import Spool
from spec_jax.text.prompts import EncodedPrompt, PromptEncoder, warn_of_unknown_characters

log = logging.getLogger(__name__)


class Data(DataOptions):
    """Reads and encodes the examples that its options name."""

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
        seqio_data = import_seqio_data()
        reader = seqio_data.read_tfrecords if self.tfrecords else seqio_data.read_tasks
        return reader(self, shard_id, num_shards)

    def downloads(self) -> list[Download]:
        """What `read` would have TensorFlow Datasets fetch. This fetches none of it."""
        if self.input or self.tfrecords:
            return []
        return list(import_seqio_data().find_downloads(self))

    def examples(self) -> list[Example]:
        return [example for task in self.read() for example in task.examples]

    def encode(self, examples: Iterable[Example], encoder: PromptEncoder) -> Spool[EncodedPrompt]:
        """Every prompt's ids, or an error that says which is at fault."""
        longest = self.feature_lengths["inputs"] if self.feature_lengths else MAX_PROMPT_TOKENS

        def encode(example: Example) -> EncodedPrompt:
            with locating(example.place):
                prompt = encoder.encode(example.prompt, self.cut_to)
                if len(ids := prompt.ids) > longest:
                    raise InputError(
                        f"the input has {len(ids)} tokens and the feature length is {longest}; "
                        f"raise that, or bind spec_jax.data.cut_to = {longest}"
                    )
            text = example.shown.get("inputs_pretokenized")
            if isinstance(text, str) and not isinstance(example.prompt, str):  # A task's own ids.
                unknown = encoder.spelling.unknown_characters(text, ids)
                return dataclasses.replace(prompt, unknown_characters=unknown)
            return prompt

        prompts = Spool(map(encode, examples))
        lengths = self.cut_to, encoder.options.truncate_to, longest
        if full := sum(len(prompt.ids) in lengths for prompt in prompts):
            log.warning(
                "%d of %d inputs were cut to, or just fill, their length", full, len(prompts)
            )
        warn_of_unknown_characters("inputs", (each.unknown_characters for each in prompts))
        return prompts


def import_seqio_data() -> ModuleType:
    try:
        with waiting("Importing seqio and TensorFlow"):
            from spec_jax.data import seqio_data
    except ModuleNotFoundError as error:
        raise InputError(
            f'tasks and TFRecord files need {error.name}: pip install ".[seqio]"'
        ) from error
    return seqio_data
