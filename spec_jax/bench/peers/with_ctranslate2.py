"""CTranslate2, in float32 and int8."""

import functools
from typing import Any

from spec_jax.bench.peers.peer import Job, Translate, UnavailableError


def contenders(job: Job) -> dict[str, Translate]:
    if not job.has_encoder:
        raise UnavailableError("it is run only on T5 models")
    import ctranslate2

    folder = str(job.scratch / "ctranslate2")
    ctranslate2.converters.TransformersConverter(job.prepared.target.name).convert(folder)
    pieces = job.prepared.encoder.tokenizer.vocabulary()
    ids = {piece: id_ for id_, piece in pieces.items()}

    def translate(translator: Any, prompt: list[int]) -> list[int]:
        (result,) = translator.translate_batch(
            [[pieces[id_] for id_ in prompt]],
            beam_size=1,
            max_input_length=0,
            max_decoding_length=job.max_new_tokens,
            return_end_token=True,
        )
        return [ids[piece] for piece in result.hypotheses[0]]

    return {
        f"CTranslate2, {kind}": functools.partial(
            translate, ctranslate2.Translator(folder, compute_type=kind, intra_threads=job.threads)
        )
        for kind in ("float32", "int8")
    }
