"""The script that a peer runs in, so that it meets none of our threads or libraries.

The first line of input names one of the loaders below and gives its arguments. Each later line
holds arguments for the function that the loader returned. All lines, and the answers, are JSON.
A loader imports only what its peer's own users would.
"""

import inspect
import json
import os
import shutil
import sys
from collections.abc import Callable
from typing import Any

Ids = list[list[int]]


def checkout(folder: str, models: list[str], options: dict[str, Any]) -> Callable[..., Ids]:
    sys.path.insert(0, folder)
    import spec_jax

    # A benchmark repeats its prompts, which a checkout with a prefix cache would not read again.
    known = inspect.signature(spec_jax.load).parameters
    uncached: Any = {"prefix_cache": 0} if "prefix_cache" in known else {}
    drafted = spec_jax.load(*models, **uncached)
    decoders: Any = {True: drafted, False: drafted.without_draft()}
    return lambda prompts, drafting: [
        result.tokens for result in decoders[drafting].generate(prompts, **options)
    ]


def ctranslate2_converter(target: str) -> Callable[[str], str]:
    import ctranslate2

    return ctranslate2.converters.TransformersConverter(target).convert


def ctranslate2(folder: str, **settings: Any) -> Callable[..., list[list[Any]]]:
    import ctranslate2

    translator = ctranslate2.Translator(folder, **settings)

    def run(prompts: list[Any], targets: list[Any] | None = None, **options: Any) -> list[Any]:
        if targets is not None:
            return [each.log_probs for each in translator.score_batch(prompts, targets, **options)]
        return [each.hypotheses[0] for each in translator.translate_batch(prompts, **options)]

    return run


def faster_whisper(
    folder: str, target: str, kind: str, threads: int, num_beams: int
) -> Callable[..., Any]:
    """With the settings of `comparison.SPEECH`, or to subtitle with its own but for the beams."""
    import ctranslate2
    import numpy as np
    import pysubs2
    from faster_whisper import BatchedInferencePipeline, WhisperModel
    from huggingface_hub import hf_hub_download

    for name in ("tokenizer.json", "preprocessor_config.json"):  # Or it would fetch tiny's.
        own = os.path.join(target, name)
        shutil.copy(own if os.path.exists(own) else hf_hub_download(target, name), folder)
    model = WhisperModel(folder, "cpu", compute_type=kind, cpu_threads=threads)
    names = "<|endoftext|>", "<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"
    end, *prompt = map(model.hf_tokenizer.token_to_id, names)
    off = dict.fromkeys(
        ("compression_ratio_threshold", "log_prob_threshold", "no_speech_threshold")
    )

    def transcribe(samples: np.ndarray, bare: bool) -> list[int]:
        if not bare:
            options = {"beam_size": num_beams, "without_timestamps": len(samples) <= 480_000}
            segments, _ = model.transcribe(samples, "en", temperature=0, **options | off)
            return [token for segment in segments for token in segment.tokens]
        features = model.feature_extractor(np.pad(samples, (0, 480_000 - len(samples))))[:, :3000]
        window = ctranslate2.StorageView.from_array(np.ascontiguousarray(features[None]))
        return list(model.model.generate(window, [prompt], beam_size=num_beams)[0].sequences_ids[0])

    def run(name: str, way: str, **batched: int) -> list[Any]:
        if way != "subtitle":
            return [token for token in transcribe(np.load(name), way == "bare") if token < end]
        segments, _ = (BatchedInferencePipeline(model) if batched else model).transcribe(
            name, "en", beam_size=num_beams, vad_filter=True, word_timestamps=True, **batched
        )
        cues = [{"start": each.start, "end": each.end, "text": each.text} for each in segments]
        return list(pysubs2.load_from_whisper(cues).to_string("srt").splitlines())

    return lambda files, **options: [run(name, **options) for name in files]


def t5x(folder: str, target: str, num_beams: int) -> Callable[..., list[int]]:
    sys.path.append(folder)  # spec_jax only reads the weights, and may not be installed.
    from spec_jax.bench.peers.peer import UnavailableError
    from spec_jax.bench.peers.with_t5x import load_t5x
    from spec_jax.checkpoints.formats import locate

    try:
        return load_t5x(locate(target).open(), "float32", num_beams)
    except UnavailableError as error:
        raise ModuleNotFoundError(str(error)) from None


def transformers(
    models: list[str], has_encoder: bool, dtype: str, threads: int, options: dict[str, Any]
) -> Callable[..., Ids]:
    import torch
    from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

    torch.set_num_threads(threads)
    kind = AutoModelForSeq2SeqLM if has_encoder else AutoModelForCausalLM
    target, *drafts = (kind.from_pretrained(name, dtype=dtype) for name in models)
    for parameter in (each for model in (target, *drafts) for each in model.parameters()):
        parameter.data = parameter.data.clone()  # A mapped file's pages can be evicted.

    def translate(prompts: Ids, assisted: bool) -> Ids:
        ids, assistant = torch.tensor(prompts), drafts[0] if assisted else None
        with torch.inference_mode():
            output = target.generate(
                ids, attention_mask=torch.ones_like(ids), assistant_model=assistant, **options
            )
        return output[:, 1 if has_encoder else ids.shape[1] :].tolist()

    return translate


def main() -> None:
    """The first answer is null once the peer is loaded, or else says why it cannot run.

    Each later one holds a result, and the events that JAX reported while it was computed.
    """
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # What the peer prints must not be taken for an answer.
    loader, settings = json.loads(input())
    try:
        peer = globals()[loader](**settings)
    except ModuleNotFoundError as error:
        print(json.dumps(str(error)), file=answers)
        return
    print("null", file=answers)
    events: dict[str, float] = {}
    if "jax" in sys.modules:
        sys.modules["jax"].monitoring.register_event_duration_secs_listener(
            lambda event, duration_secs, **_: events.update({event: duration_secs})
        )
    for arguments, keywords in map(json.loads, sys.stdin):
        events.clear()
        print(json.dumps([peer(*arguments, **keywords), events]), file=answers)


if __name__ == "__main__":
    main()
