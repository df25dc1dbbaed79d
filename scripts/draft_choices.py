"""How often a target's greedy token is its draft's first, second, ... choice.

usage: python scripts/draft_choices.py TARGET DRAFT PROMPT_FILE

`RUNNERS_UP` in spec_jax/drafters/theory.py comes from this.
"""

import sys

import numpy as np

import spec_jax
from spec_jax.data.prompt_files import read_prompts
from spec_jax.runtime.scoring import answer_log_probs

CHOICES = 8


def main(target_name: str, draft_name: str, prompt_file: str) -> None:
    target = spec_jax.load(target_name)
    draft = spec_jax.load(draft_name, dtype="int8").engine.parts.target
    prompts = [target.encode(line.prompt) for line in read_prompts(prompt_file)]
    ranks: list[int] = []
    for prompt, result in zip(prompts, target.generate(prompts), strict=True):
        log_probs = answer_log_probs(draft, prompt, result.tokens)
        chosen = log_probs[np.arange(len(result.tokens)), result.tokens]
        ranks += (log_probs > chosen[:, None]).sum(1).tolist()
    first, *others = np.bincount(ranks, minlength=CHOICES)[:CHOICES] / len(ranks)
    print(f"{len(ranks)} tokens; α = {first:.3f}")
    print("Of the rest, the next choices take", *(f"{share / (1 - first):.3f}" for share in others))


if __name__ == "__main__":
    main(*sys.argv[1:])
