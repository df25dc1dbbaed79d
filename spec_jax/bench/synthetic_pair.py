"""A target and a draft with random weights, built to agree at a given α.

They are ordinary models of the real sizes, so they run the real programs at the real cost. Only the
values of some weights are special. The first few hundred tokens have orthogonal embeddings, and
what the layers add to an embedding is kept small. The output matrix then works as a table, from
the last token to the next one's logits. In the target's table, token t is followed by t + 1. In the
draft's, t + 1 is the first choice for a share α of the tokens, and a runner-up for some others.

A real draft knows where it is unsure, and its tree branches there. This one is equally sure
everywhere, so its trees yield less than a real draft's do at the same α.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from spec_jax.bench.feature_checks import CheckError
from spec_jax.drafters.theory import RUNNERS_UP
from spec_jax.drafters.tree import SHARPNESS
from spec_jax.hardware.choice import Placement
from spec_jax.models.config import Config
from spec_jax.models.linen import LinenModel
from spec_jax.models.sizes import EMBEDDING
from spec_jax.models.synthetic import random_model
from spec_jax.runtime.options import RowOptions
from spec_jax.runtime.requests import Request
from spec_jax.text.result import Stats

OUTPUT = "decoder/logits_dense/kernel"
# The layers then move a logit by about 0.01. That changes no choice, but it shows in the
# log-probabilities, so a comparison of their bits still finds a fault in a cache.
DAMPING = 0.003
TOP_LOGIT = 20.0  # Far above those of all the other tokens together.
LEAST_GAP = 0.3  # Between the logits of two choices, so that rounding cannot swap them.
LEAST_CHANCE = 1e-3


@dataclasses.dataclass(frozen=True)
class SyntheticPair:
    """Builds the two models, and the requests on which they agree.

    Attributes:
        target: The target's architecture.
        draft: The draft's.
        alpha: How often the draft's first choice is to be the target's greedy token.
    """

    target: Config
    draft: Config
    alpha: float

    @property
    def cycle(self) -> int:
        """The tokens that a greedy answer goes through, again and again."""
        configs = self.target, self.draft
        return min(min(each.width - 1, each.vocab_size) for each in configs)

    def target_model(self, placement: Placement) -> LinenModel:
        return self._model(self.target, placement, np.zeros(self.cycle, int), seed=0)

    def draft_model(self, placement: Placement) -> LinenModel:
        evenly = (np.arange(self.cycle) + 0.5) / self.cycle
        ranks = np.searchsorted(np.cumsum(self._chances), evenly)
        return self._model(self.draft, placement, np.random.default_rng(0).permutation(ranks), 1)

    def request(self, prompt: Sequence[int], options: RowOptions, number: int) -> Request:
        """Its answer takes up the cycle where that of the `number` before it ends."""
        token = number * options.max_new_tokens % self.cycle
        if self.target.has_encoder:
            return Request(prompt, options, start_token=token)
        return Request([*prompt[:-1], token], options)

    def check_agreement(self, stats: Stats) -> None:
        """Raises if the counts are so far from α that the draft must have been computed wrongly."""
        if stats.alpha is None:
            return
        places = min(stats.accepted + stats.corrected, self.cycle)
        # At least four standard errors, whatever α is.
        if abs(stats.alpha - self.alpha) > 2 / places**0.5:
            raise CheckError(f"the pair agreed at α = {stats.alpha:.2f}, and not at {self.alpha:g}")

    @property
    def _chances(self) -> np.ndarray:
        """That the draft's first, second, ... choice is right."""
        chances = [self.alpha, *((1 - self.alpha) * share for share in RUNNERS_UP)]
        return np.array(chances[: self.cycle - 1])

    def _table(self, ranks: np.ndarray) -> np.ndarray:
        """[token, next token]: logits in which t + 1 has the given rank after t."""
        # With these, a tree takes each choice to be right as often as it really is.
        logits = np.log(np.maximum(self._chances, LEAST_CHANCE)) / SHARPNESS
        gaps = LEAST_GAP * np.arange(len(logits))
        logits = np.minimum.accumulate(logits + gaps) - gaps
        table = np.zeros((self.cycle, self.cycle))
        for token, rank in enumerate(ranks):
            ahead = np.insert(2 + np.arange(len(logits)), rank, 1)[: len(logits)]
            table[token, (token + ahead) % self.cycle] = TOP_LOGIT + logits - logits[0]
        return table

    def _model(
        self, config: Config, placement: Placement, ranks: np.ndarray, seed: int
    ) -> LinenModel:
        # An output matrix of its own takes a step as long to read as the embedding table would.
        untied: Any = dataclasses.replace(config, tied=False)
        # They have a mean of 0 and a variance of 1, so that no kind of norm changes them.
        random = np.random.default_rng(seed).normal(size=(config.width, self.cycle))
        embeddings = np.linalg.qr(random - random.mean(0))[0].T * config.width**0.5
        output = embeddings.T @ self._table(ranks) / config.width
        output *= config.width**0.5 if untied.scale_logits else 1
        rows = {EMBEDDING: embeddings.astype(np.float32), OUTPUT: output.astype(np.float32)}
        return random_model(untied, placement, seed, DAMPING, rows)
