"""usage: spec-jax peers --target=T --draft=D --input=FILE

Times greedy decoding or beam search on a CPU, end to end, beside other decoders. A peer that is not
installed, or not run on this kind of model, is skipped. With t5-large, they need 20 GB together.
Prompts come one at a time or, with --file_batch_sizes, as one file.
"""

import json
from pathlib import Path

from absl import flags

from spec_jax.cli import common_flags
from spec_jax.cli.common_flags import given
from spec_jax.cli.output_files import check_output
from spec_jax.data.prompt_files import FORMAT_FIELDS
from spec_jax.durable import replace_text
from spec_jax.errors import InputError

DATA = ("input", *FORMAT_FIELDS, "limit", "cut_to")
DECODING = ("max_new_tokens", "num_beams", "beam_rules")


def define_flags(values: flags.FlagValues) -> None:
    common_flags.define(values, "target", "draft", *DATA, *DECODING, "chat", "overwrite")
    flags.DEFINE_integer("repeats", 1, "Passes over the prompts.", flag_values=values)
    flags.DEFINE_list("file_batch_sizes", [], "For peers to try on the file.", flag_values=values)
    flags.DEFINE_string("checkout", None, "Another version of spec_jax.", flag_values=values)
    flags.DEFINE_list("dtype", "float32,auto,int8", "Our own contenders.", flag_values=values)
    everyone = "ctranslate2,t5x,transformers,llama_cpp"
    flags.DEFINE_list("peers", everyone, "Whom to compare with.", flag_values=values)
    flags.DEFINE_string("llama_cpp", None, "Where llama.cpp is installed.", flag_values=values)
    flags.DEFINE_string("output", None, "A JSON file for the report.", flag_values=values)


def run(values: flags.FlagValues, words: list[str]) -> None:
    common_flags.refuse_words(words)
    if not (values.target and values.draft and values.dtype):
        raise InputError("--target, --draft and at least one --dtype are required")
    output = values.output and check_output(values.output, values.overwrite, values.input)

    from spec_jax.bench.peers.comparison import Comparison, format_comparison
    from spec_jax.data.sources import Data
    from spec_jax.loading.loader import prepare
    from spec_jax.text.options import Options

    data = Data(**given(values, *DATA))
    (task,) = data.read()
    options = Options(**given(values, *DECODING))
    loader = prepare(values.target, values.draft)
    prompts = data.encode(task.examples, loader.encoder.for_chat(bool(values.chat)))
    comparison = Comparison(
        peers=list(dict.fromkeys(values.peers + ["checkout"] * bool(values.checkout))),
        dtypes=values.dtype,
        **{name: getattr(options, name) for name in DECODING},
        file_batch_sizes=[common_flags.number_or_word(size) for size in values.file_batch_sizes],
        repeats=values.repeats,
        llama_cpp=values.llama_cpp and Path(values.llama_cpp),
        checkout=values.checkout and Path(values.checkout),
    )
    report = comparison.run(loader, list(prompts))
    print(format_comparison(report))
    if output:
        replace_text(output, json.dumps(report, indent=2) + "\n")
