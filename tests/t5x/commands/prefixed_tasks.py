"""A task whose preprocessor gin configures."""

import gin
import seqio
import user_tasks


@gin.configurable
def add_prefix(dataset, prefix=""):
    return dataset.map(lambda example: example | {"inputs": prefix + example["inputs"]})


user_tasks.add_task("prefixed", "news.tsv", add_prefix, seqio.preprocessors.tokenize_and_append_eos)
