"""From an encoded prompt and the options of a call to the requests that a session decodes."""

from collections.abc import Sequence

from spec_jax.runtime.requests import Request
from spec_jax.text.draws import each_draw
from spec_jax.text.options import Options
from spec_jax.text.prompts import PromptEncoder
from spec_jax.text.ranking import Ranking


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
        self.encoder, self.options = encoder.for_options(options), options
        self.end_tokens = options.end_tokens(end_tokens)
        self._prefix, self._draws = self.encoder.encode_prefix(options), each_draw(options)
        self.ranking = Ranking(self.encoder, self.end_tokens) if options.ranks_choices else None

    @property
    def requests_per_prompt(self) -> int:
        return len(self.ranking or self._draws)

    def requests(self, ids: Sequence[int], sample_id: int) -> list[Request]:
        """Returns a request for each of the prompt's samples, or for each choice to be ranked."""
        if self.ranking:
            return self.ranking.requests(ids, sample_id)
        shared = sample_id, self._prefix, self.end_tokens
        return [self.encoder.request(ids, draw, *shared) for draw in self._draws]
