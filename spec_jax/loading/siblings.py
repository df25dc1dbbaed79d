"""The smaller sibling of each well-known model, which `draft="auto"` stands for.

A model is known by its shape, so that a fine-tune, an adapter, a local copy and a T5X checkpoint
are known too. A wrong guess costs only speed, and the vocabularies are compared before it is used.
"""

import re
from collections.abc import Container, Mapping
from pathlib import PurePath
from typing import NamedTuple

from spec_jax.checkpoints.formats import ModelFiles
from spec_jax.text.tokenizer import Tokenizer, settings_of


class Line(NamedTuple):
    """Models that were published together.

    Attributes:
        model_type: As in their config.json.
        vocab_sizes: Theirs, and those of their fine-tunes.
        sizes: The width and the decoder's layers of each model that has a smaller sibling.
        siblings: For variants that have one shape. Each key is a pattern for a model's name or its
            end token, and the first that is found decides. None is for a variant with no sibling.
        gated: Whether their MLPs are.
    """

    model_type: str
    vocab_sizes: Container[int]
    sizes: Container[tuple[int, int]]
    siblings: Mapping[str, str | None]
    gated: bool = True


def _near(size: int) -> range:
    """Fine-tuning may add a few tokens, or drop the padding."""
    return range(size - 512, size + 512)


ANY, CHAT = "", r"instruct|<\|im_end\|>|<\|eot_id\|>"
T5_SIZES = [(768, 12), (1024, 24), (2048, 24), (4096, 24)]
# The last two are large-v3-turbo and the distilled large models.
WHISPER_SIZES = [(512, 6), (768, 12), (1024, 24), (1280, 32), (1280, 4), (1280, 2)]
LINES = [
    Line("t5", _near(32128), T5_SIZES, {ANY: "google-t5/t5-small"}, gated=False),
    Line(
        "t5",
        _near(32128),
        T5_SIZES,
        {
            "flan": "google/flan-t5-small",
            "lm.adapt": None,
            r"t5.v?1.1": "google/t5-v1_1-small",
            ANY: "google/flan-t5-small",  # Unlike v1.1, it was trained to answer.
        },
    ),
    Line("mt5", _near(250112), T5_SIZES, {"mt0": "bigscience/mt0-small", ANY: "google/mt5-small"}),
    Line("whisper", [51864], WHISPER_SIZES, {ANY: "openai/whisper-tiny.en"}, gated=False),
    Line("whisper", [51865, 51866], WHISPER_SIZES, {ANY: "openai/whisper-tiny"}, gated=False),
    Line(
        "gpt2", _near(50257), [(768, 12), (1024, 24)], {ANY: "distilbert/distilgpt2"}, gated=False
    ),
    Line(
        "gpt2", _near(50257), [(1280, 36), (1600, 48)], {ANY: "openai-community/gpt2"}, gated=False
    ),
    Line(
        "llama",
        _near(49152),
        [(960, 32), (2048, 24)],
        {CHAT: "HuggingFaceTB/SmolLM2-135M-Instruct", ANY: "HuggingFaceTB/SmolLM2-135M"},
    ),
    Line(
        "llama",
        _near(128256),
        [(3072, 28), (4096, 32), (8192, 80), (16384, 126)],
        {CHAT: "meta-llama/Llama-3.2-1B-Instruct", ANY: "meta-llama/Llama-3.2-1B"},
    ),
    Line(
        "qwen2",
        _near(151936),
        [(1536, 28), (2048, 36), (3584, 28), (5120, 48), (5120, 64), (8192, 80)],
        {
            f"coder.*({CHAT})": "Qwen/Qwen2.5-Coder-0.5B-Instruct",
            "coder": "Qwen/Qwen2.5-Coder-0.5B",
            CHAT: "Qwen/Qwen2.5-0.5B-Instruct",
            ANY: "Qwen/Qwen2.5-0.5B",
        },
    ),
    Line(
        "qwen3",
        _near(151936),
        [(2048, 28), (2560, 36), (4096, 36), (5120, 40), (5120, 64)],
        {"-base": "Qwen/Qwen3-0.6B-Base", ANY: "Qwen/Qwen3-0.6B"},
    ),
]


def smaller_sibling(target: ModelFiles, tokenizer: Tokenizer) -> str | None:
    """The hub name of a model that drafts well for `target`, if one is known."""
    config = target.config()
    # The last two parts of a path, since a checkpoint's own folder is often named for its step.
    names = ("/".join(PurePath(name).parts[-2:]) for name in target.names)
    hints = " ".join([*names, str(settings_of(tokenizer).get("eos_token"))]).lower()
    for line in LINES:
        if (
            (line.model_type, line.gated) == (target.model_type, config.gated)
            and config.vocab_size in line.vocab_sizes
            and (config.width, config.decoder_layers) in line.sizes
        ):
            return next(name for hint, name in line.siblings.items() if re.search(hint, hints))
    return None
