"""Greedy `choices`: each is scored as `Decoder.score` would score it, and the likeliest is given.

Taking the likeliest token at each step would give whichever choice begins best.
"""

import dataclasses
import functools
from collections.abc import Sequence

from spec_jax.errors import locating
from spec_jax.runtime.requests import Request
from spec_jax.text.options import Options
from spec_jax.text.prompts import PromptEncoder
from spec_jax.text.result import Result
from spec_jax.text.tokenizer import settings_of


class Ranking:
    """Makes the requests that score a prompt's choices, and one result of theirs.

    Args:
        encoder: For the options that have the choices.
        end_tokens: The ids that end an answer.
    """

    def __init__(self, encoder: PromptEncoder, end_tokens: Sequence[int]) -> None:
        self._encoder, self._options = encoder, encoder.options
        self._choices = list(dict.fromkeys(self._options.choices or ()))
        with locating("choices"):
            self._ids = [
                encoder.encode_answer(each, whole=True, chat=self._options.chat)
                for each in self._choices
            ]
        # After an encoder, a whole answer has its end token already. A chat model may have
        # several, and its tokenizer names the one that ends a turn.
        pieces, named = encoder.tokenizer.vocabulary(), settings_of(encoder.tokenizer)
        ends = [id_ for id_ in end_tokens if pieces.get(id_) == named.get("eos_token")]
        ending = list(ends or end_tokens)[:1]
        self._targets = [ids if ids and encoder.has_encoder else ids + ending for ids in self._ids]
        self._options_for = functools.cache(self._scoring_options)

    def __len__(self) -> int:
        return len(self._choices)

    def requests(self, ids: Sequence[int], sample_id: int) -> list[Request]:
        """Returns one for each choice. They share the prompt's prefill."""
        with locating("choices"):
            self._encoder.check_room(ids, max(map(len, self._targets)))
        start = self._encoder.start_token_for(self._options)
        return [
            Request(ids, self._options_for(len(own)), sample_id, own, start_token=start)
            for own in self._targets
        ]

    def best(self, results: Sequence[Result]) -> Result:
        """Returns the answer, from the results of one prompt's `requests`."""
        indices, ids = range(len(self)), self._ids
        first = ids[max(indices, key=lambda n: sum(results[n].logprobs[: len(ids[n])]))]
        # Without its end token, "1" would always score above "10", which begins with it.
        rivals = [n for n in indices if ids[n][: len(first)] == first]
        winner = max(rivals, key=lambda n: results[n].score)
        result = dataclasses.replace(results[winner], seed=self._options.seed, sequences=[])
        if len(result.tokens) > (limit := self._options.max_new_tokens):
            result = _cut(
                result, limit, self._encoder.renderer(self._options).text(result.tokens[:limit])
            )
        else:  # A tokenizer may have normalised the choice.
            text = self._choices[winner] if self._options.skip_special_tokens else result.text
            result = dataclasses.replace(result, text=text, finish_reason="stop")
        return Result.first_of([result])

    def _scoring_options(self, tokens: int) -> Options:
        scoring = self._options.for_scoring(tokens)
        return dataclasses.replace(scoring, record_rounds=self._options.record_rounds)


def _cut(result: Result, limit: int, text: str) -> Result:
    """The result as it would have been if the token limit had ended it."""
    return dataclasses.replace(
        result,
        text=text,
        tokens=result.tokens[:limit],
        finish_reason="length",
        logprobs=result.logprobs[:limit],
        sources=result.sources[:limit],
        top_logprobs=result.top_logprobs[:limit],
        score=sum(result.logprobs[:limit]),
        stats=dataclasses.replace(
            result.stats, tokens=limit, accepted=min(result.stats.accepted, limit)
        ),
    )
