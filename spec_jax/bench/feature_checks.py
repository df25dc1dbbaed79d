"""Tries each feature on the device at hand, through the public API, on small random models.

They are small because the time goes into compiling. Each draft is its target without the last
layer, so that some guesses are right and some wrong.
"""

import contextlib
import dataclasses
import functools
import http.client
import importlib.util
import json
import re
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import tokenizers
from jax.sharding import Mesh
from tokenizers import decoders, models, pre_tokenizers

from spec_jax.bench.machine import Report
from spec_jax.bench.peers.peer import UnavailableError
from spec_jax.checkpoints.checkpoint import Presets
from spec_jax.core.loop import Parts
from spec_jax.drafters.guess_source import GuessSource
from spec_jax.hardware.choice import accelerator_placement
from spec_jax.hardware.host import can_call_host
from spec_jax.loading.rules import choose_verifier
from spec_jax.models.config import Config
from spec_jax.models.synthetic import random_model
from spec_jax.models.t5 import T5Config
from spec_jax.models.whisper import WhisperConfig
from spec_jax.runtime.engine import Engine
from spec_jax.runtime.scoring import answer_log_probs
from spec_jax.speech.decoder import SpeechDecoder
from spec_jax.speech.recording import RATE
from spec_jax.text.decoder import Decoder
from spec_jax.text.prompts import PromptEncoder
from spec_jax.text.result import COUNTS, Result, Stats
from spec_jax.text.tokenizer import JsonTokenizer

PROMPTS = ("The ferry leaves at seven.", "Close the window.")
TOKENS, ROOM = 24, 64  # Of an answer, and for a prompt or an answer.
GAMMA, TREE, BEAMS, HEAD_SIZE = 3, 7, 2, 64
PATIENCE = 600  # The seconds that the server may take to compile and answer.
PATTERN = r"[a-z]{12}: [0-9]{4}"
# In Whisper's order. They follow the 256 bytes, and the first one ends an answer.
SPECIAL = ("endoftext", "startoftranscript", "translate", "transcribe", "startofprev", "nospeech")
END, VOCAB_SIZE = 256, 384  # The ids after "notimestamps" are timestamps.
# How far a log-probability may be from that of a pass of another shape, by the type of products.
TOLERANCE = {"bfloat16": 0.1, "float32": 1e-3}


class CheckError(Exception):
    """The device gave a wrong result."""


@dataclasses.dataclass(frozen=True)
class FeatureChecks:
    """A check raises CheckError, or returns the counts of its guesses."""

    mesh: Mesh | None = None

    @property
    def by_name(self) -> dict[str, Callable[[], Report]]:
        names = "greedy", "sampled", "trees", "beams", "scoring", "grammar", "speech", "server"
        return {name: getattr(self, name) for name in names}

    def greedy(self) -> Report:
        return self._generate(self._text)

    def sampled(self) -> Report:
        return self._generate(self._text, temperature=0.8, top_k=40, top_p=0.9, seed=0)

    def trees(self) -> Report:
        return self._generate(self._decoder(self._t5, tree=TREE))

    def beams(self) -> Report:
        """In float32, since in bfloat16 a near tie may change a search's hypotheses."""
        decoder = self._decoder(self._t5, "float32", tree=8 * BEAMS, bitwise=False)
        options = {"max_new_tokens": TOKENS, "num_beams": BEAMS, "num_return_sequences": BEAMS}
        fast, plain = (
            each.generate(PROMPTS, **options) for each in (decoder, decoder.without_draft())
        )
        for prompt, own, theirs in zip(PROMPTS, fast, plain, strict=True):
            ours, wanted = ([each.tokens for each in x.sequences] for x in (own, theirs))
            _require(ours == wanted, f"the hypotheses are {ours}, and with no draft {wanted}")
            _check_logprobs(decoder, prompt, own)
        return _counts(each.stats for each in fast)

    def scoring(self) -> Report:
        results = self._text.score(PROMPTS, PROMPTS[::-1], top_logprobs=2)
        for prompt, result in zip(PROMPTS, results, strict=True):
            log_probs = _check_logprobs(self._text, prompt, result)
            top = [max(place.values()) for place in result.top_logprobs]
            _check_close(self._text, top, log_probs.max(1), "the likeliest tokens")
        return {"tokens": sum(len(result.tokens) for result in results)}

    def grammar(self) -> Report:
        _need_extra("grammar", "llguidance", "referencing")
        if not can_call_host():
            raise UnavailableError("its matcher needs a CPU device; add cpu to JAX_PLATFORMS")
        results = _same_bits(self._text, regex=PATTERN)
        for text in (result.text for result in results):
            _require(bool(re.fullmatch(PATTERN, text)), f"{text!r} does not match {PATTERN}")
        return _counts(each.stats for each in results)

    def speech(self) -> Report:
        heads, width = self._t5.heads, self._t5.width
        config = WhisperConfig(VOCAB_SIZE, width, heads, width, 1, 3, 100, ROOM, "gelu", END + 1)
        decoder = self._decoder(dataclasses.replace(config, tied=False))
        seconds = np.arange(3 * RATE) / RATE  # A window is 2 seconds.
        sound = np.float32(0.2 * np.sin(2 * np.pi * (400 * seconds + 100 * np.sin(2 * seconds))))
        # The thresholds and the voice detector would skip a random model's windows.
        options = {"temperature": 0, "logprob_threshold": None, "no_speech_threshold": None}
        options |= {"vad_filter": False, "word_timestamps": True}
        fast, plain = (
            each.transcribe((sound, RATE), **options) for each in (decoder, decoder.without_draft())
        )
        _require(bool(fast.segments), "the transcript is empty")
        _require(fast.segments == plain.segments, "a draft changed the transcript's bits")
        return _counts([fast.stats])

    def server(self) -> Report:
        _need_extra("serve", "fastapi", "uvicorn", "prometheus_client")
        from spec_jax.serve.options import ServeOptions
        from spec_jax.serve.server import Server

        options = ServeOptions(
            port=0, batch_size=2, max_prompt_tokens=ROOM, max_new_tokens=ROOM, num_beams="none"
        )
        decoder = self._text
        server = Server(lambda: decoder, options, "checkup")
        # `Server.in_background` would wait for every program, where these requests need a few.
        with ThreadPoolExecutor(1) as thread:
            serving = thread.submit(server.serve_forever)
            try:
                while not (server.service.worker or serving.done()):
                    time.sleep(0.1)
                # One prompt gets a batch of its own, and two share the full batch.
                replies = [*_complete(server.port, PROMPTS[:1]), *_complete(server.port, PROMPTS)]
            finally:
                server.should_exit = True
                serving.result()
        for prompt, reply in zip([PROMPTS[0], *PROMPTS], replies, strict=True):
            log_probs, chosen = _one_pass(decoder, prompt, reply["tokens"])
            _check_close(decoder, chosen, log_probs.max(1), "the greedy tokens")
        return _counts(Stats(*(reply["stats"][name] for name in COUNTS)) for reply in replies)

    @property
    def _t5(self) -> T5Config:
        heads = max(self.mesh.shape["model"] if self.mesh else 1, 2)
        width = heads * HEAD_SIZE
        return T5Config(VOCAB_SIZE, width, heads, HEAD_SIZE, width, 1, 3)

    @functools.cached_property
    def _text(self) -> Decoder:
        return self._decoder(self._t5)

    def _decoder(
        self, config: Config, dtype: str = "auto", tree: int | None = None, bitwise: bool = True
    ) -> Decoder:
        place = functools.partial(accelerator_placement, mesh=self.mesh, device=jax.devices()[0])
        target = random_model(config, place(dtype, draft=False))
        shorter = dataclasses.replace(config, decoder_layers=config.decoder_layers - 1)
        drafter = GuessSource(random_model(shorter, place(dtype, draft=True))).drafter(
            target, GAMMA, tree
        )
        parts = Parts(target, drafter, choose_verifier("auto"))
        kind: Any = SpeechDecoder if config.takes_audio else Decoder
        encoder = PromptEncoder.of(_byte_tokenizer(), config)
        return kind(Engine(parts, self.mesh, ROOM, ROOM, bitwise), encoder, (END,), Presets())

    def _generate(self, decoder: Decoder, **options: Any) -> Report:
        results = _same_bits(decoder, **options)
        for prompt, result in zip(PROMPTS, results, strict=True):
            _check_logprobs(decoder, prompt, result)
        return _counts(each.stats for each in results)


def _same_bits(decoder: Decoder, **options: Any) -> list[Result]:
    """The results with a draft, which must be those without one."""
    fast, plain = (
        each.generate(PROMPTS, max_new_tokens=TOKENS, **options)
        for each in (decoder, decoder.without_draft())
    )
    for own, theirs in zip(fast, plain, strict=True):
        ours, wanted = own.tokens, theirs.tokens
        _require(ours == wanted, f"the tokens are {ours}, and with no draft {wanted}")
        _require(own.logprobs == theirs.logprobs, "a draft changed the target's bits")
    return fast


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise CheckError(fault)


def _need_extra(extra: str, *packages: str) -> None:
    if not all(map(importlib.util.find_spec, packages)):
        raise UnavailableError(f'it needs an extra: pip install ".[{extra}]"')


def _counts(each: Iterable[Stats]) -> Report:
    stats = sum(each, Stats())
    return {"tokens": stats.tokens, "accepted": stats.accepted, "corrected": stats.corrected}


def _complete(port: int, prompts: Sequence[str]) -> list[Report]:
    """The server's own fields of each prompt's greedy answer."""
    body = json.dumps({"prompt": prompts, "max_tokens": TOKENS, "temperature": 0})
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, PATIENCE)) as connection:
        connection.request("POST", "/v1/completions", body)
        reply = json.load(connection.getresponse())
    _require("choices" in reply, f"the server answered {reply}")
    return [choice["spec_jax"] for choice in reply["choices"]]


def _one_pass(decoder: Decoder, prompt: str, tokens: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """The log-probabilities along an answer, and its own tokens', with no decoding loop."""
    log_probs = answer_log_probs(decoder.engine.parts.target, decoder.encode(prompt), tokens)
    return log_probs, log_probs[np.arange(len(tokens)), tokens]


def _check_logprobs(decoder: Decoder, prompt: str, result: Result) -> np.ndarray:
    log_probs, wanted = _one_pass(decoder, prompt, result.tokens)
    _check_close(decoder, result.logprobs, wanted, "the answer's tokens")
    return log_probs


def _check_close(decoder: Decoder, found: Any, wanted: np.ndarray, whose: str) -> None:
    backend: Any = decoder.engine.backend
    error = np.abs(found - wanted).max()
    fault = f"the log-probabilities of {whose} are {error:.2g} from a single pass's"
    _require(error <= TOLERANCE[backend.operands], fault)


@functools.cache
def _byte_tokenizer() -> JsonTokenizer:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    built = tokenizers.Tokenizer(models.BPE({each: id_ for id_, each in enumerate(alphabet)}, []))
    built.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    built.decoder = decoders.ByteLevel()
    built.add_special_tokens([f"<|{name}|>" for name in (*SPECIAL, "notimestamps")])
    return JsonTokenizer("bytes", built.to_str())
