"""The measurements of docs/results.md that no command makes. `results.py` runs this.

It also writes the inputs that other measurements need, and draws the README's picture.
"""

import argparse
import contextlib
import functools
import importlib.metadata
import itertools
import json
import logging
import math
import time
import wave
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import jiwer
import jsonschema
import numpy as np

import spec_jax
from spec_jax.bench.machine import new_report
from spec_jax.bench.peers.accuracy import word_errors as count_word_errors
from spec_jax.bench.peers.comparison import SPEECH
from spec_jax.bench.timing import interleave
from spec_jax.cli.model_sizes import find_config
from spec_jax.durable import replace_text
from spec_jax.planning.engines import chosen_round
from spec_jax.planning.question import Question
from spec_jax.runtime.audio import EncodedAudio
from spec_jax.speech.media import RATE, read_audio
from spec_jax.text.grammars import GrammarMatcher

T5 = "google-t5/t5-large", "google-t5/t5-small"
SMOL = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
PICTURED = "translate English to German: The night train to Vienna was late, so we drank coffee."
TIMED_SCHEMAS = 8
TALKS = {"talk": 130, "short_talk": 50}  # The most seconds of speech in each.

Rows = list[dict[str, str]]


def read_lines(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def dense_speech(data: Path) -> np.ndarray:
    """Thirty seconds with no pause."""
    return read_audio(min((data / "audio/long").iterdir()))[: 30 * RATE]


def talk(data: Path, seconds: float, pauses: tuple[int, ...] = (1, 6, 1, 12)) -> tuple[Any, str]:
    """Up to so many seconds of LibriSpeech, with pauses of faint hiss between, and its text."""
    listed = read_lines(data / "audio/transcripts.jsonl")
    listed = [each for each in listed if each["file"].startswith("librispeech")]
    ends = itertools.accumulate(each["seconds"] for each in listed)
    listed = [each for each, end in zip(listed, ends, strict=True) if end <= seconds]
    parts, noise = [], np.random.default_rng(0)
    for each, pause in zip(listed, itertools.cycle(pauses)):
        parts += read_audio(data / "audio" / each["file"]), noise.normal(0, 1e-3, pause * RATE)
    return np.concatenate(parts).astype(np.float32), " ".join(each["text"] for each in listed)


def write_wav(path: Path, samples: np.ndarray) -> None:
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes((samples.clip(-1, 1) * 32767).astype("<i2").tobytes())


def write_inputs(data: Path, folder: Path) -> None:
    """That speech, two talks with their texts, and 50 prompts with four targets each to score."""
    write_wav(folder / "dense.wav", dense_speech(data))
    for name, seconds in TALKS.items():
        samples, text = talk(data, seconds)
        write_wav(folder / f"{name}.wav", samples)
        replace_text(folder / f"{name}.txt", text)
    news = read_lines(data / "ende.jsonl")
    pairs = ({"inputs": news[n % 50]["inputs"], "targets": news[n]["targets"]} for n in range(200))
    lines = sorted(map(json.dumps, pairs))
    replace_text(folder / "pairs.jsonl", "".join(f"{line}\n" for line in lines))


def timed(cases: dict[str, Callable[[Any], Any]], inputs: list[Any]) -> dict[str, Any]:
    """One pass of each case over the inputs, in turns."""
    contenders = {name: functools.partial(map, each, inputs) for name, each in cases.items()}
    return {name: own for name, (own,) in interleave(contenders).items()}


def speed_rows(title: str, passes: dict[str, Any]) -> Rows:
    """The first case is the baseline."""
    first = next(iter(passes.values()))
    expected, rows = [result.tokens for result in first.values], []
    for name, own in passes.items():
        stats = sum((result.stats for result in own.values), spec_jax.Stats())
        same = sum(r.tokens == tokens for r, tokens in zip(own.values, expected, strict=True))
        speed, count = f"{first.seconds / own.seconds:.2f}×", f"{same} of {len(expected)}"
        row = {title: name, "tokens a round": f"{stats.tokens_per_round:.1f}"}
        rows.append(row | {"speed": speed, "identical": count})
    return rows


def picture(data: Path) -> str:
    rounds = spec_jax.load(*T5).generate(PICTURED, record_rounds=True).rounds
    assert rounds is not None
    return rounds.as_svg()


def predictions(data: Path) -> Rows:
    decoder, news = spec_jax.load(*T5, prefix_cache=0), read_lines(data / "ende.jsonl")
    prompts = [line["inputs"] for line in news[:12]]
    right = [result.text for result in decoder.generate(prompts, batch_size=1)]
    # Words are counted through all the answers, and replaced by those of other sentences.
    others = iter(" ".join(line["targets"] for line in news[100:]).split())
    numbers = iter(range(1, 10**6))
    edited = [
        " ".join(word if next(numbers) % 10 else next(others) for word in text.split())
        for text in right
    ]
    useless = [line["targets"] for line in news[50:62]]
    kinds = {"none": [None] * 12, "right": right, "every tenth word changed": edited}
    rows = []
    for draft, own in {"none": decoder.without_draft(), "t5-small": decoder}.items():

        def generate(own: Any, texts: list[Any], index: int) -> Any:
            return own.generate(prompts[index], prediction=texts[index])

        cases = {
            name: functools.partial(generate, own, texts)
            for name, texts in (kinds | {"another sentence": useless}).items()
        }
        passes = timed(dict(cases), list(range(12)))
        rows += [{"draft": draft} | row for row in speed_rows("prediction", passes)]
    return rows


def trees(data: Path) -> Rows:
    """A count of tokens does not depend on the machine, so a card's choice can be counted here."""
    prompts = [line["inputs"] for line in read_lines(data / "ende.jsonl")[::4]]
    rows: Rows = []
    gamma, tree, texts = 7, None, None
    for _ in range(2):  # The chain's α then decides the shape.
        decoder = spec_jax.load(*T5, gamma=gamma, tree=tree)
        results = decoder.generate(prompts, max_new_tokens=128, batch_size=8)
        stats = sum((result.stats for result in results), spec_jax.Stats())
        texts = texts or [result.text for result in results]
        same = sum(result.text == text for result, text in zip(results, texts, strict=True))
        rows.append(
            {
                "guesses": f"a tree of {tree} in {gamma} passes" if tree else f"a chain of {gamma}",
                "α": f"{stats.alpha:.2f}",
                "tokens a round": f"{stats.tokens_per_round:.2f}",
                "identical": f"{same} of {len(texts)}",
            }
        )
        shape = chosen_round(Question("h100", alpha=stats.alpha), *map(find_config, T5)).draft
        gamma, tree = shape.steps, shape.nodes or None
    return rows


def chat_turns(data: Path) -> Rows:
    decoder = spec_jax.load(SMOL[1])
    articles = " ".join(line["inputs"] for line in read_lines(data / "summaries.jsonl"))
    system = decoder.tokenizer.decode(decoder.tokenizer.encode(articles)[:800])
    chats = itertools.count()

    def chat() -> Iterator[float]:
        """Yields the seconds to the first token of each turn, in a chat that is not cached yet."""
        messages = [{"role": "system", "content": system}]
        options: Any = {"chat": True, "max_new_tokens": 24, "prompt_cache_key": str(next(chats))}
        for question in "What is this about?", "Say more.":
            messages.append({"role": "user", "content": question})
            began, stream = time.perf_counter(), decoder.stream(messages, **options)
            first = next(stream)
            yield time.perf_counter() - began
            messages.append({"role": "assistant", "content": first + "".join(stream)})

    medians = np.median([each.values for each in interleave({"chat": chat}, 3)["chat"]], axis=0)
    return [
        {"turn": turn, "first token": f"{1000 * seconds:.0f} ms"}
        for turn, seconds in zip(("first", "second"), medians, strict=True)
    ]


def schemas(data: Path) -> dict[str, Rows]:
    decoder, cases, refused = spec_jax.load(*SMOL, prefix_cache=0), [], 0
    for path in sorted((data / "schemas").glob("*.json")):
        schema, task = json.loads(path.read_bytes()), path.stem.rpartition("_")[0]
        options = {"chat": True, "json_schema": schema, "max_new_tokens": 96}
        prompt = f"Give the arguments for a call of {task}, as JSON."
        try:
            decoder.results([prompt], **options)  # This checks it, and decodes nothing yet.
            cases.append((prompt, options))
        except spec_jax.InputError:
            refused += 1

    def generate(own: Any, guesses_forced: bool, case: Any) -> Any:
        unguessed = mock.patch.object(GrammarMatcher, "forced", return_value=[])
        with contextlib.nullcontext() if guesses_forced else unguessed:
            return own.generate(case[0], **case[1])

    contenders: dict[str, Any] = {
        "nothing": functools.partial(generate, decoder.without_draft(), False),
        "the forced text": functools.partial(generate, decoder.without_draft(), True),
        "that and the draft": functools.partial(generate, decoder, True),
    }
    passes = timed(contenders, cases[:: len(cases) // TIMED_SCHEMAS][:TIMED_SCHEMAS])
    results = [generate(decoder, True, case) for case in cases]
    finished = [
        (r, case) for r, case in zip(results, cases, strict=True) if r.finish_reason == "stop"
    ]
    valid = sum(_is_valid(result.text, options["json_schema"]) for result, (_, options) in finished)
    counts = {"schemas": len(cases) + refused, "refused": refused, "finished": len(finished)}
    return {
        "schemas": speed_rows("guesses come from", passes),
        "valid": [{name: str(count) for name, count in (counts | {"valid": valid}).items()}],
    }


def _is_valid(text: str, schema: Any) -> bool:
    return bool(jsonschema.validators.validator_for(schema)(schema).is_valid(json.loads(text)))


def speech_decoding(data: Path) -> Rows:
    """The window is encoded once, beforehand, so this times all that a draft can shorten."""
    decoder: Any = spec_jax.load("openai/whisper-small", "openai/whisper-tiny")
    samples, encoded = dense_speech(data), []

    def encode_once(*arguments: Any) -> Any:
        encoded.extend([] if encoded else [EncodedAudio(*arguments)])
        return encoded[0]

    def transcribe(own: Any, _: int) -> Any:
        with mock.patch("spec_jax.speech.transcription.EncodedAudio", encode_once):
            return own.transcribe((samples, RATE), timestamps=False, **SPEECH)

    sides = {"none": decoder.without_draft(), "whisper-tiny": decoder}
    cases: dict[str, Any] = {
        name: functools.partial(transcribe, own) for name, own in sides.items()
    }
    transcribe(decoder, 0)  # Encodes the window.
    return speed_rows("draft", timed(cases, [0, 1, 2]))


def word_errors(data: Path) -> Rows:
    import transformers

    name, listed = "openai/whisper-base", read_lines(data / "audio/transcripts.jsonl")
    listed = [each for each in listed if each["file"].startswith("librispeech")]
    recordings = [read_audio(data / "audio" / each["file"]) for each in listed]
    decoder = spec_jax.load(name, "openai/whisper-tiny")
    ours = decoder.transcribe(recordings, sample_rate=RATE, timestamps=False, **SPEECH)
    processor = transformers.WhisperProcessor.from_pretrained(name)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)

    def theirs(samples: np.ndarray) -> str:
        features = processor(samples, sampling_rate=RATE, return_tensors="pt").input_features
        ids = model.generate(features, language="en", task="transcribe")[0]
        return str(processor.decode(ids, skip_special_tokens=True))

    def normalized(texts: Iterator[str]) -> list[str]:
        return list(map(processor.tokenizer.normalize, texts))

    references = normalized(each["text"] for each in listed)
    texts = {"spec_jax": (each.text for each in ours), "transformers": map(theirs, recordings)}
    return [
        {"decoder": decoder, "word error rate": f"{jiwer.wer(references, normalized(own)):.2%}"}
        for decoder, own in texts.items()
    ]


def word_times(data: Path) -> Rows:
    """With the voice detector on, words are aligned whether or not they are asked for."""
    decoder: Any = spec_jax.load("openai/whisper-small", "openai/whisper-tiny")
    sound = dense_speech(data)[: 28 * RATE], RATE
    ways = {"neither": {}, "word times": {"word_timestamps": True}}
    ways["word times and the voice detector"] = {"word_timestamps": True, "vad_filter": True}
    cases: dict[str, Any] = {
        name: functools.partial(decoder.transcribe, **SPEECH | {"timestamps": False} | own)
        for name, own in ways.items()
    }
    cases["word times"](sound)  # Compiles.
    passes = timed(cases, [sound] * 3)
    first = passes["neither"].seconds
    return [{"with": name, "time": f"{own.seconds / first:.2f}×"} for name, own in passes.items()]


def batched_errors(data: Path) -> Rows:
    name = "openai/whisper-base"
    decoder: Any = spec_jax.load(name)
    long = [x for x in read_lines(data / "audio/transcripts.jsonl") if x["file"].startswith("long")]
    one_reader = np.concatenate([read_audio(data / "audio" / each["file"]) for each in long])
    recordings = {
        "ten readers, with pauses": talk(data, math.inf),
        "one reader, without": (one_reader, " ".join(each["text"] for each in long)),
    }

    def errors(samples: np.ndarray, text: str, options: dict[str, bool]) -> str:
        found = decoder.transcribe((samples, RATE), language="en", **options)
        return "{} in {}".format(*count_word_errors(name, text, found.text))

    ways = {"the default": {}, "batched": {"batched": True}, "no detector": {"vad_filter": False}}
    return [
        {"way": way} | {title: errors(*each, options) for title, each in recordings.items()}
        for way, options in ways.items()
    ]


def main() -> None:
    parts = picture, predictions, chat_turns, schemas, speech_decoding, word_errors
    by_name = {part.__name__: part for part in (*parts, trees, word_times, batched_errors)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=by_name)
    parser.add_argument("data", type=Path)
    parser.add_argument("--output", type=Path, required=True)
    given = parser.parse_args()
    logging.getLogger("spec_jax").setLevel(logging.ERROR)
    write_inputs(given.data, given.output.parent)
    packages = "flax", "ctranslate2", "faster-whisper", "transformers", "llguidance"
    versions = {name: importlib.metadata.version(name) for name in packages}
    report = new_report() | {"versions": versions, "found": by_name[given.part](given.data)}
    replace_text(given.output, json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
