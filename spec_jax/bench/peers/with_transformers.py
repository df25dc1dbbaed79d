"""Hugging Face transformers, plain and with assisted generation."""

import functools
from typing import Any

from spec_jax.bench.peers.peer import Job, Translate


def contenders(job: Job) -> dict[str, Translate]:
    import torch
    import transformers

    torch.set_num_threads(job.threads)

    def load(name: str) -> Any:
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32)
        for parameter in model.parameters():  # Out of the mapped file, whose pages can be evicted.
            parameter.data = parameter.data.clone()
        return model

    target, draft = load(job.prepared.target.name), load(job.draft)

    def translate(prompt: list[int], **options: Any) -> list[int]:
        with torch.inference_mode():
            output = target.generate(
                torch.tensor([prompt]), max_new_tokens=job.max_new_tokens, num_beams=1, **options
            )
        return list(output[0, 1:].tolist())

    return {
        "transformers": translate,
        "transformers, assisted": functools.partial(translate, assistant_model=draft),
    }
