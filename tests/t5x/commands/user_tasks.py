"""A user's task module, over the files beside it."""

import seqio
import tensorflow as tf

FEATURE = seqio.Feature(seqio.SentencePieceVocabulary("spiece.model"))


@seqio.map_over_dataset
def to_example(line):
    fields = tf.strings.split(line, "\t")
    return {"inputs": fields[0], "targets": fields[1], "bytes": tf.strings.length(line)}


def add_task(name, file, *steps):
    seqio.TaskRegistry.add(
        name,
        source=seqio.TextLineDataSource({"test": file, "validation": "notes.tsv"}),
        preprocessors=[to_example, *steps],
        output_features={"inputs": FEATURE, "targets": FEATURE},
    )


# A trimmed input loses its end token in the first, and keeps it in the second.
add_task("news", "news.tsv", seqio.preprocessors.tokenize, seqio.preprocessors.append_eos)
add_task("notes", "notes.tsv", seqio.preprocessors.tokenize_and_append_eos)
seqio.MixtureRegistry.add("news_and_notes", ["news", "notes"], default_rate=1)
