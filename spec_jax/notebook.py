"""What the notebooks call: models and data to suit the device, and pictures of results."""

import collections
import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from spec_jax.bench.machine import describe_machine, name_machine
from spec_jax.bench.pairs import fitting_pair
from spec_jax.bench.paper_rows import TASKS
from spec_jax.bench.timing import interleave
from spec_jax.errors import InputError
from spec_jax.hardware.choice import on_cpu
from spec_jax.text.decoder import Decoder
from spec_jax.text.result import Result
from spec_jax.text.rounds import Rounds


def pick_models() -> tuple[str, str]:
    """The largest target that fits, and its draft. SPEC_JAX_MODELS=TARGET,DRAFT overrides that."""
    if chosen := os.environ.get("SPEC_JAX_MODELS"):
        target, _, draft = chosen.partition(",")
        return target, draft
    return fitting_pair()


def row_flags(folder: str | os.PathLike[str]) -> list[str]:
    """Flags of `spec-jax paper` for Table 2's first row, at a size that suits the device.

    The sentences are WMT14's test set, which sacrebleu fetches without the 1.7 GB of training
    data that TensorFlow Datasets would.

    Args:
        folder: For the prompts, the report and the table.
    """
    import sacrebleu

    try:
        sentences = Path(sacrebleu.get_source_file("wmt14/full", "en-de")).read_text("utf-8")
    except OSError as error:
        raise InputError(
            f"sacrebleu could not fetch WMT14's test set ({error}); check the connection, or "
            "give `spec-jax paper` your own prompts with --ende_input"
        ) from error
    prompts = Path(folder) / "wmt14_ende.txt"
    prompts.parent.mkdir(parents=True, exist_ok=True)
    lines = (f"{TASKS['ende'].prefix} {line}\n" for line in sentences.split("\n") if line)
    prompts.write_text("".join(lines), "utf-8")
    target, draft = pick_models()
    return [
        "--rows=ende_small_t0",
        f"--target={target}",
        f"--draft={draft}",
        f"--ende_input={prompts}",
        f"--output_dir={folder}",
        f"--limit={10 if on_cpu() else 100}",
        "--repeats=1",
        "--gin.spec_jax.bench.xla_baseline=False",  # On a CPU it is a second copy of the target.
    ]


def coloured(decoder: Decoder, result: Result) -> str:
    """HTML of a whole answer, with each token coloured by where it came from."""
    rounds = Rounds.of(result.tokens, result.sources, (), decoder.encoder.token_bytes)
    return (result.rounds or rounds).as_html(stepwise=False)


def timed(decoders: Mapping[str, Decoder], prompt: str) -> dict[str, tuple[Result, float]]:
    """Each decoder's answer to `prompt`, and the seconds that it took with nothing to compile."""
    cases = {
        name: functools.partial(map, each.generate, [prompt]) for name, each in decoders.items()
    }
    return {name: (only.values[0], only.seconds) for name, (only,) in interleave(cases).items()}


def machine() -> str:
    """The device and the versions that a notebook's outputs come from."""
    return name_machine(describe_machine())


def histogram(samples: dict[str, Sequence[Result]], bars: int = 10) -> Any:
    """How often each decoder gave each of the commonest texts, with two standard errors."""
    from matplotlib.figure import Figure

    counts = {name: collections.Counter(r.text for r in each) for name, each in samples.items()}
    texts = [text for text, _ in sum(counts.values(), collections.Counter()).most_common(bars)]
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(samples)
    for index, (name, counted) in enumerate(counts.items()):
        total = counted.total()
        shares = np.array([counted[text] for text in texts]) / total
        errors = 2 * np.sqrt(shares * (1 - shares) / total)
        places = np.arange(len(texts)) - 0.4 + (index + 0.5) * height
        axes.barh(places, shares, height, xerr=errors, label=name)
    axes.set_yticks(range(len(texts)), texts, parse_math=False)
    axes.invert_yaxis()
    axes.set_xlabel("share of samples, ± 2 standard errors")
    axes.legend(loc="lower right")
    return figure
