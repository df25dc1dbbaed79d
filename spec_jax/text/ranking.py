"""Greedy `choices`: each is scored as `Decoder.score` would score it, and the likeliest is given.

Taking the likeliest token at each step would give whichever choice begins best.
"""

import dataclasses
from collections.abc import Sequence

from spec_jax.errors import locating
from spec_jax.text.prompts import PromptEncoder
from spec_jax.text.result import Result
from spec_jax.text.tokenizer import settings_of


class Ranking:
    """Holds the choices as `targets` to score, and picks the winner among their results.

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
        self.targets = [ids if ids and encoder.has_encoder else ids + ending for ids in self._ids]

    def best(self, results: Sequence[Result]) -> Result:
        """Returns the answer, from the results for one prompt's `targets`."""
        indices, ids = range(len(self._ids)), self._ids
        first = ids[max(indices, key=lambda n: sum(results[n].logprobs[: len(ids[n])]))]
        # Without its end token, "1" would always score above "10", which begins with it.
        rivals = [n for n in indices if ids[n][: len(first)] == first]
        winner = max(rivals, key=lambda n: results[n].score)
        result = dataclasses.replace(results[winner].sequences[0], seed=self._options.seed)
        if len(result.tokens) > (limit := self._options.max_new_tokens):
            renderer = self._encoder.renderer(self._options)
            return _cut(result, limit, renderer.text(result.tokens[:limit]))
        # A tokenizer may have normalised the choice.
        text = self._choices[winner] if self._options.skip_special_tokens else result.text
        return dataclasses.replace(result, text=text, finish_reason="stop")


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
