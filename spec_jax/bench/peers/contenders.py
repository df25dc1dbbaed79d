"""The peers that run in worker.py. Each function starts one for a job, and names its contenders."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from spec_jax.bench.peers.peer import Job, Translate, UnavailableError
from spec_jax.bench.peers.with_t5x import width
from spec_jax.checkpoints.repository import Repository
from spec_jax.hardware.choice import on_cpu
from spec_jax.speech.media import RATE


def checkout(job: Job) -> dict[str, Translate]:
    """Another version of spec_jax, at its default settings."""
    if job.checkout is None or not (job.checkout / "spec_jax" / "__init__.py").is_file():
        raise UnavailableError("give the folder of another version's sources as --checkout")
    search = {"num_beams": job.num_beams, "beam_rules": job.options.beam_rules}
    options = {"max_new_tokens": job.max_new_tokens, **search}
    folder = job.checkout.resolve()
    ask = job.start_worker("checkout", folder=str(folder), models=job.models, options=options)
    name = f"spec_jax in {folder.name}"
    drafting = {name: True} if job.file_batch_sizes else {name: True, f"{name}, plain": False}
    return {name: functools.partial(ask, drafting=each) for name, each in drafting.items()}


def ctranslate2(job: Job) -> dict[str, Translate]:
    """It is tried with its threads on one batch and with a batch for each, since either can win.

    For a single prompt, the second way is one thread. A file is also tried at each batch size.
    """
    if not job.has_encoder:
        raise UnavailableError("it is run only on models with an encoder")
    folder = str(job.scratch / "ctranslate2")
    with contextlib.ExitStack() as cleanup:  # The converter's memory is given back at once.
        converting = dataclasses.replace(job, cleanup=cleanup)
        converting.start_worker("ctranslate2_converter", target=job.models[0])(folder)
    if job.task in ("transcribe", "subtitle"):
        return _whispers(job, folder)
    pieces = job.loader.encoder.tokenizer.vocabulary()
    ids, options = {piece: id_ for id_, piece in pieces.items()}, job.options.after(1)

    def spelled(text: list[int]) -> list[str]:
        return [pieces[id_] for id_ in text]

    def load(kind: str, batches_at_once: int) -> Callable[[int, list[Any]], list[list[Any]]]:
        threads = {
            "inter_threads": batches_at_once,
            "intra_threads": job.threads // batches_at_once,
        }
        ask = job.start_worker("ctranslate2", folder=folder, compute_type=kind, **threads)

        def translate(batch_size: int, inputs: list[Any]) -> list[list[Any]]:
            # A short file is split further, or some threads would have no batch.
            size = min(batch_size, math.ceil(len(inputs) / batches_at_once))
            shared = {"max_batch_size": size, "max_input_length": 0}
            if job.task == "score":  # It adds a target's end token itself.
                targets = [spelled(target[:-1]) for _, target in inputs]
                return list(ask([spelled(prompt) for prompt, _ in inputs], targets, **shared))
            answers = ask(
                list(map(spelled, inputs)),
                beam_size=job.num_beams,
                length_penalty=1 if options.length_penalty is None else options.length_penalty,
                no_repeat_ngram_size=options.no_repeat_ngram_size,
                min_decoding_length=max(options.min_new_tokens, 1),
                max_decoding_length=options.max_new_tokens,
                return_end_token=True,
                **shared,
            )
            return [[ids[piece] for piece in answer] for answer in answers]

        return translate

    if not job.file_batch_sizes:
        ways = {"": 1} | ({", one thread": job.threads} if job.threads > 1 else {})
        return {
            f"CTranslate2, {kind}{name}": functools.partial(load(kind, batches_at_once), 1)
            for kind in job.peer_dtypes
            for name, batches_at_once in ways.items()
        }
    translators = {
        (kind, name): load(kind, batches_at_once)
        for kind in job.peer_dtypes
        for name, batches_at_once in {"shared threads": 1, "a thread each": job.threads}.items()
    }
    return {
        f"CTranslate2, {kind}, batch {size}, {name}": functools.partial(translate, size)
        for (kind, name), translate in translators.items()
        for size in job.file_batch_sizes
    }


def _whispers(job: Job, folder: str) -> dict[str, Translate]:
    """faster-whisper, and for recordings of one window the CTranslate2 call that it is built on.

    To subtitle, its batched pipeline is also tried at each batch size.
    """
    settings = {"folder": folder, "threads": job.threads, "num_beams": job.num_beams}
    has_short_recordings = job.task == "transcribe" and all(
        len(np.load(name, mmap_mode="r")) <= 30 * RATE for name in job.prompts
    )
    found: dict[str, Translate] = {}
    for kind in job.peer_dtypes:
        ask = job.start_worker("faster_whisper", target=job.models[0], kind=kind, **settings)
        found[f"faster-whisper, {kind}"] = own = functools.partial(ask, way=job.task)
        for size in job.file_batch_sizes if job.task == "subtitle" else ():
            found[f"faster-whisper, {kind}, batch {size}"] = functools.partial(own, batch_size=size)
        if has_short_recordings:
            found[f"CTranslate2, {kind}"] = functools.partial(ask, way="bare")
    return found


def t5x(job: Job) -> dict[str, Translate]:
    """T5X pays for spare room, so it is given the least that holds each prompt and its answer."""
    if not on_cpu():
        raise UnavailableError(
            "this process holds the accelerator; `spec-jax paper` times it there"
        )
    assert job.ours is not None
    folder = str(Path(__file__).parents[3])
    ask = job.start_worker("t5x", folder=folder, target=job.models[0], num_beams=job.num_beams)
    slots = {
        tuple(prompt): width(max(len(prompt), len(answer)))
        for prompt, answer in zip(job.prompts, job.ours(job.prompts), strict=True)
    }

    def translate(prompt: list[int]) -> list[int]:
        size = slots[tuple(prompt)]
        return ask(prompt, size, min(size, job.max_new_tokens), 0.0)

    return {"T5X": lambda prompts: list(map(translate, prompts))}


def transformers(job: Job) -> dict[str, Translate]:
    """Plain and with assisted generation, in float32 and in a checkpoint's own bfloat16."""
    config = Repository(job.models[0]).read_json("config.json") or {}
    in_bfloat16 = "bfloat16" in (config.get("dtype"), config.get("torch_dtype"))
    options = {"max_new_tokens": job.max_new_tokens, "num_beams": job.num_beams, "do_sample": False}
    models = [each.name for each in (job.loader.target, job.draft_model) if each]
    settings = {"models": models, "has_encoder": job.has_encoder, "threads": job.threads}
    found: dict[str, Translate] = {}
    for dtype in ("float32", "bfloat16") if in_bfloat16 else ("float32",):
        ask = job.start_worker("transformers", dtype=dtype, options=options, **settings)
        found[f"transformers, {dtype}"] = functools.partial(ask, assisted=False)
        if job.num_beams == 1 and job.draft_model:  # With beams, it drops its draft.
            found[f"transformers, {dtype}, assisted"] = functools.partial(ask, assisted=True)
    return found
