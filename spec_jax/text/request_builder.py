"""From an encoded prompt to the requests that a session decodes, and from their results to one."""

import dataclasses
import functools
from collections.abc import Sequence

from spec_jax.errors import locating
from spec_jax.runtime.requests import Prediction, Request
from spec_jax.text.draws import each_draw
from spec_jax.text.grammars import GrammarMatcher
from spec_jax.text.options import Options
from spec_jax.text.prompts import EncodedPrompt, PromptEncoder
from spec_jax.text.ranking import Ranking
from spec_jax.text.result import Result
from spec_jax.text.tools import QWEN


class RequestBuilder:
    """Checks the options against the model, and prepares what all their prompts share.

    Args:
        encoder: The model's.
        options: For every prompt.
        end_tokens: The checkpoint's, which the options may replace.
    """

    def __init__(
        self, encoder: PromptEncoder, options: Options, end_tokens: tuple[int, ...]
    ) -> None:
        options.check_ids(encoder.vocab_size)
        self.encoder = encoder = encoder.for_options(options)
        self.options, self.end_tokens = options, options.end_tokens(end_tokens)
        self._grammar = None
        if options.grammar_option:
            calls = encoder.call_format if options.tools else QWEN
            self._grammar = encoder.grammars.compiled(
                options, not encoder.continues(options.chat), calls
            )
        self._prefix, self._draws = encoder.encode_prefix(options), each_draw(options)
        self._prediction = encoder.encode_prediction(options.prediction)
        self._ranking = Ranking(encoder, self.end_tokens) if options.ranks_choices else None
        self._scoring_options = functools.cache(options.for_scoring)
        start = encoder.languages.start_token(options)
        self._start_token = None if start == encoder.start_token else start

    @property
    def requests_per_prompt(self) -> int:
        return len(self._ranking.targets if self._ranking else self._draws)

    def requests(self, prompt: EncodedPrompt, sample_id: int) -> list[Request]:
        """Returns a request for the prompt's target, for each greedy choice, or for each sample.

        Args:
            prompt: From `encoder`.
            sample_id: With the seed, all that the prompt's random draws depend on.
        """
        if prompt.target:
            return [self._scoring(prompt.ids, prompt.target, sample_id)]
        if self._ranking:
            with locating("choices"):
                self.encoder.check_room(prompt.ids, max(map(len, self._ranking.targets)))
            return [self._scoring(prompt.ids, each, sample_id) for each in self._ranking.targets]
        return [self._generating(prompt, draw, sample_id) for draw in self._draws]

    def result(self, prompt: EncodedPrompt, results: Sequence[Result]) -> Result:
        """Returns the prompt's result, from those of its `requests` in their order."""
        if prompt.target:  # It was not cut short, though it filled its token limit.
            sequences = [dataclasses.replace(results[0].sequences[0], finish_reason="stop")]
        elif self._ranking:
            sequences = [self._ranking.best(results)]
        else:
            sequences = [each for result in results for each in result.sequences]
        noted = functools.partial(
            dataclasses.replace,
            truncated=prompt.truncated,
            unknown_characters=prompt.unknown_characters,
        )
        return Result.first_of(list(map(noted, sequences)))

    def _scoring(self, ids: Sequence[int], target: Sequence[int], sample_id: int) -> Request:
        options = self._scoring_options(len(target))
        return Request(ids, options, sample_id, target, start_token=self._start_token)

    def _generating(self, prompt: EncodedPrompt, draw: Options, sample_id: int) -> Request:
        encoder, ends, prediction, matcher = self.encoder, self.end_tokens, None, None
        options = draw.after(length := encoder.text_before_answer(prompt.ids))
        if draw.target_language and (first := encoder.languages.first_token(draw)) is not None:
            options = dataclasses.replace(options, forced_bos_token_id=first)
        if expected := prompt.prediction or self._prediction:
            ending = () if expected[-1] in ends else ends[:1]
            prediction = Prediction([*expected, *ending], encoder.token_bytes.word_starts)
        if self._grammar is not None:
            begin = bool(options.forced_bos_token_id) and length == 1
            places = range(begin, options.max_new_tokens - bool(options.forced_eos_token_id))
            # The matcher keeps to the minimum length, since it knows where a text must end.
            matcher = GrammarMatcher(self._grammar, ends, places, options.min_new_tokens)
            options = dataclasses.replace(options, min_new_tokens=0)
        return Request(
            prompt.ids,
            options,
            sample_id,
            self._prefix,
            eager=bool(options.stops),
            prediction=prediction,
            matcher=matcher,
            start_token=self._start_token,
        )
