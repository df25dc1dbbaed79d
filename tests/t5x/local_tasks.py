"""seqio tasks over local files, as a user would register them."""

import os

import seqio
import tensorflow as tf

FOLDER = os.environ["TEST_TASK_FOLDER"]
FEATURE = seqio.Feature(seqio.SentencePieceVocabulary(os.environ["TEST_TASK_VOCABULARY"]))


@seqio.map_over_dataset
def split_line(line):
    fields = tf.strings.split(line, "\t")
    return {"inputs": fields[0], "targets": fields[1]}


def lengths(targets, predictions):
    return {"target_letters": sum(map(len, targets)), "answer_letters": sum(map(len, predictions))}


for name in ("first", "second"):
    seqio.TaskRegistry.add(
        name,
        source=seqio.TextLineDataSource({"test": f"{FOLDER}/{name}.tsv"}),
        preprocessors=[split_line, seqio.preprocessors.tokenize, seqio.preprocessors.append_eos],
        output_features={"inputs": FEATURE, "targets": FEATURE},
        metric_fns=[lengths],
    )
seqio.MixtureRegistry.add("both", ["first", "second"], default_rate=1)
