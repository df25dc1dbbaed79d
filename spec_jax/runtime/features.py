"""Which optional parts a compiled loop has. Each costs time to compile, or in every round."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from spec_jax.core.sampling import Sampler, Stages
from spec_jax.runtime.logits_functions import Code
from spec_jax.runtime.requests import Request, TableSizes, TimestampIds
from spec_jax.runtime.shapes import Shape, bucket

GREEDY, ALL_STAGES = Stages(False, False, False), Stages(True, True, True)


@dataclasses.dataclass(frozen=True)
class Features:
    """The defaults are those of plain greedy decoding. A row need not use what the loop has.

    Attributes:
        end_tokens: The room for the ids that end a row.
        stages: Those of sampling. With None, each is behind a branch.
        tables: The room for the built-in logits processors, or None to leave them out.
        longest_ngram: A bound on `no_repeat_ngram_size`, which static loops need.
        timestamps: For Whisper's rules.
        prefix: Whether a row's first tokens can be forced.
        skippable: The processors above are behind a branch, for when no row uses them.
        logits_fn: The caller's own processor.
        grammar: It calls a matcher on the host.
        known_text: Guesses also come from a prefix, a grammar or a prediction.
        prediction: The room for a prediction's tokens.
        top_logprobs: The likeliest tokens are recorded.
        rejected: The rejected guesses are recorded.
    """

    end_tokens: int = 1
    stages: Stages | None = GREEDY
    tables: TableSizes | None = None
    longest_ngram: int | None = None
    timestamps: TimestampIds | None = None
    prefix: bool = False
    skippable: bool = False
    logits_fn: Code | None = None
    grammar: bool = False
    known_text: bool = False
    prediction: int = 0
    top_logprobs: bool = False
    rejected: bool = False

    @classmethod
    def needed_by(
        cls, requests: Sequence[Request], shape: Shape, end_tokens: int, static_loops: bool
    ) -> "Features":
        """No more than these requests use, apart from their `logits_fn`."""
        options = [request.options for request in requests]
        features = cls(
            end_tokens,
            timestamps=next((each.timestamps for each in requests if each.timestamps), None),
            prefix=any(request.prefix for request in requests),
            grammar=any(request.matcher for request in requests),
        )
        if any(request.has_builtin_processors for request in requests):
            longest = bucket(max(each.no_repeat_ngram_size for each in options), 4)
            features = dataclasses.replace(
                features,
                tables=TableSizes.needed_by(options).rounded_up(),
                longest_ngram=longest if static_loops else None,
            )
        if shape.beams:
            return features
        temperature, top_k, top_p, _ = np.transpose([each.sampling for each in options])
        stages = Sampler(temperature, top_k, top_p).specialized().stages
        predicted = [len(each.prediction.ids) for each in requests if each.prediction]
        return dataclasses.replace(
            features,
            # Where a branch costs nothing, one program serves every kind of sampling. Greedy
            # decoding still has its own, since sampling takes long to compile.
            stages=stages if static_loops or stages == GREEDY else None,
            known_text=any(request.has_known_text for request in requests),
            prediction=bucket(max(predicted), shape.capacity) if predicted else 0,
            top_logprobs=any(each.top_logprobs for each in options),
            rejected=any(each.record_rounds for each in options),
        )

    def __str__(self) -> str:
        uses = {
            "sampling": self.stages != GREEDY,
            "logits processors": self.tables or self.prefix or self.logits_fn,
            "a grammar": self.grammar,
            "known text": self.known_text,
            "top_logprobs": self.top_logprobs,
        }
        return ", ".join(name for name, used in uses.items() if used)
