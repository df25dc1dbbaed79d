"""The script that a peer runs in, so that it meets none of our threads or libraries.

The first line of input names one of the loaders below and gives its arguments. Each later line
holds arguments for the function that the loader returned. All lines, and the answers, are JSON.
A loader imports only what its peer's own users would.
"""

import inspect
import json
import os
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


def ctranslate2(folder: str, **settings: Any) -> Callable[..., list[list[str]]]:
    import ctranslate2

    translator = ctranslate2.Translator(folder, **settings)
    return lambda prompts, **options: [
        result.hypotheses[0] for result in translator.translate_batch(prompts, **options)
    ]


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
    target, draft = (kind.from_pretrained(name, dtype=dtype) for name in models)
    for parameter in (*target.parameters(), *draft.parameters()):
        parameter.data = parameter.data.clone()  # A mapped file's pages can be evicted.

    def translate(prompts: Ids, assisted: bool) -> Ids:
        ids, assistant = torch.tensor(prompts), draft if assisted else None
        with torch.inference_mode():
            output = target.generate(
                ids, attention_mask=torch.ones_like(ids), assistant_model=assistant, **options
            )
        return output[:, 1 if has_encoder else ids.shape[1] :].tolist()

    return translate


def main() -> None:
    """The first answer is null once the peer is loaded, or else says why it cannot run."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # What the peer prints must not be taken for an answer.
    loader, settings = json.loads(input())
    try:
        peer = globals()[loader](**settings)
    except ModuleNotFoundError as error:
        print(json.dumps(str(error)), file=answers)
        return
    print("null", file=answers)
    for arguments, keywords in map(json.loads, sys.stdin):
        print(json.dumps(peer(*arguments, **keywords)), file=answers)


if __name__ == "__main__":
    main()
