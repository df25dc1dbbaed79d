"""usage: spec-jax checkup [--target=xxl --draft=small] [--mesh=model=4]

Checks every feature on this device, with random weights and no download. Then it measures the
speed-up of a synthetic pair that agrees at --alpha, and times single passes, beam search, and T5X
where that is installed. The report is written after each part. A part that fails does not stop the
others, and makes the exit status 1.
"""

import json
from typing import Any

from absl import flags

from spec_jax.cli import common_flags
from spec_jax.cli.common_flags import given
from spec_jax.cli.output_files import check_output
from spec_jax.durable import replace_text
from spec_jax.errors import DecodingError
from spec_jax.limits import MAX_BEAMS, MAX_GAMMA, MAX_PROMPT_TOKENS, check_whole_number

MODELS = {
    "target": (None, "A size from gin/models, or a model's shape. [the largest that fits]"),
    "draft": ("small", "Likewise."),
    "reference": ("large", "Likewise, for the check in float32."),
}
SIZES = ("xxl", "xl", "large", "base")
NUMBERS = {
    "input_length": (512, MAX_PROMPT_TOKENS, "Tokens in a prompt."),
    "max_new_tokens": (128, MAX_PROMPT_TOKENS, "Tokens in an answer."),
    "gamma": (7, MAX_GAMMA, "The chain to time beside the default."),
    "widest": (64, 256, "The largest verification to time."),
    "num_beams": (4, MAX_BEAMS, "For timing beam search; 1 leaves it out."),
    "repeats": (3, 1000, "Generations to time."),
}


def define_flags(values: flags.FlagValues) -> None:
    common_flags.define(values, "mesh", "overwrite")
    for name, (size, description) in MODELS.items():
        flags.DEFINE_string(name, size, description, flag_values=values)
    for name, (number, _, description) in NUMBERS.items():
        flags.DEFINE_integer(name, number, description, flag_values=values)
    flags.DEFINE_float("alpha", 0.75, "How often the pair is to agree.", 0, 1, flag_values=values)
    flags.DEFINE_float("minutes", 6, "No part is begun after this long.", 0, flag_values=values)
    flags.DEFINE_string("output", None, "A JSON file for the report.", flag_values=values)


def run(values: flags.FlagValues, words: list[str]) -> None:
    common_flags.refuse_words(words)
    output = values.output and check_output(values.output, values.overwrite)
    for name, (_, most, _) in NUMBERS.items():
        check_whole_number(name, values[name].value, 1, most)
    from spec_jax.bench.checkup import Checkup, failures
    from spec_jax.bench.checkup_report import format_checkup
    from spec_jax.cli.model_sizes import find_config
    from spec_jax.hardware.mesh import make_mesh
    from spec_jax.models.assembly import check_same_kind

    arguments: dict[str, Any] = given(values, *NUMBERS, "alpha", "minutes")
    arguments |= {name: find_config(getattr(values, name)) for name in ("draft", "reference")}
    for size in [values.target] if values.target else SIZES:
        checkup = Checkup(find_config(size), mesh=make_mesh(values.mesh), **arguments)
        if checkup.fits:
            break
    check_same_kind(checkup.draft, checkup.target)
    names = {"target": size, "draft": values.draft}

    def save(report: dict[str, Any]) -> None:
        if output:
            replace_text(output, json.dumps(names | report, indent=2) + "\n")

    report = checkup.run(save)
    print(format_checkup(report, **names))
    if broken := failures(report):
        raise DecodingError(f"the checkup failed in: {', '.join(broken)}")
