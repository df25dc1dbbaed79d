"""usage: spec-jax peers --target=T --draft=D --input=FILE

Times greedy decoding of a T5 model on a CPU, end to end, beside other decoders. A peer that is not
installed is skipped. With t5-large, all of them together need about 20 GB of memory.
"""

import json
from pathlib import Path

from absl import flags

from spec_jax.cli import common_flags
from spec_jax.cli.common_flags import given
from spec_jax.cli.output_files import check_output
from spec_jax.errors import InputError

DATA = ("input", "field", "limit", "cut_to")


def define_flags(values: flags.FlagValues) -> None:
    common_flags.define(values, "target", "draft", *DATA, "max_new_tokens", "overwrite")
    everyone = "ctranslate2,t5x,transformers,llama_cpp"
    flags.DEFINE_list("peers", everyone, "Whom to compare with.", flag_values=values)
    flags.DEFINE_string("llama_cpp", None, "Where llama.cpp is installed.", flag_values=values)
    flags.DEFINE_string("output", None, "A JSON file for the report.", flag_values=values)


def run(values: flags.FlagValues, words: list[str]) -> None:
    common_flags.refuse_words(words)
    if values.target is None or values.draft is None:
        raise InputError("--target and --draft are required")
    output = values.output and check_output(values.output, values.overwrite, values.input)

    from spec_jax.bench.peers.comparison import compare, format_comparison
    from spec_jax.t5x.data import Data
    from spec_jax.text.loading import prepare
    from spec_jax.text.options import Options

    data = Data(**given(values, *DATA))
    (task,) = data.read()
    limit = Options(**given(values, "max_new_tokens")).max_new_tokens
    prepared = prepare(values.target, values.draft)
    prompts = data.encode(task.examples, prepared.encoder)
    llama_cpp = values.llama_cpp and Path(values.llama_cpp)
    report = compare(prepared, values.draft, prompts, values.peers, limit, llama_cpp)
    print(format_comparison(report))
    if output:
        output.write_text(json.dumps(report, indent=2) + "\n")
