"""What the decoders for text and for speech have in common."""

import functools
from collections.abc import Sequence
from typing import Self, cast

from spec_jax.checkpoints.checkpoint import Presets
from spec_jax.core.loop import Parts
from spec_jax.runtime.engine import Engine
from spec_jax.runtime.options import RowOptions
from spec_jax.runtime.programs import Program
from spec_jax.runtime.requests import Request
from spec_jax.text.answer import Answer
from spec_jax.text.options import Options
from spec_jax.text.prompts import PromptEncoder


class BaseDecoder:
    """The loaded models, and all that a session or the server needs to run their requests."""

    def __init__(
        self,
        engine: Engine,
        encoder: PromptEncoder,
        end_tokens: tuple[int, ...],
        presets: Presets | None = None,
    ) -> None:
        self.engine = engine
        self.encoder = encoder
        self.tokenizer = encoder.tokenizer
        # A checkpoint may name an end token that its model lacks, and so never gives.
        self.end_tokens = tuple(id_ for id_ in end_tokens if 0 <= id_ < encoder.vocab_size)
        self.presets = presets or Presets()

    def draft_summary(self, reset: bool = False) -> str:
        """One sentence on what the draft is estimated to have saved, or on why it was off.

        Args:
            reset: Count afresh from now on. Otherwise it covers all that was decoded since `load`.
        """
        sentence = self.engine.summary.sentence()
        if reset:
            self.engine.summary.reset()
        return sentence

    def sample_request(self, options: RowOptions) -> Request:
        """A request of the kind that this model takes, with the shortest input."""
        return Request([0], options)

    def other_programs(self) -> Sequence[Program]:
        """Those that its requests need beside a session's own."""
        return ()

    def without_draft(self) -> Self:
        """Plain decoding with the same weights, which are shared and not copied."""
        return type(self)(self._plain_engine, self.encoder, self.end_tokens, self.presets)

    @functools.cached_property
    def _plain_engine(self) -> Engine:
        return self.engine.with_parts(Parts(self.engine.parts.target))

    def answer_for(self, request: Request) -> Answer:
        """What gathers the updates of a request from a `RequestBuilder`."""
        options = cast(Options, request.options)
        renderer = self.encoder.renderer(options, request.ids)
        lossy, ends = self.engine.parts.verifier.lossy, options.end_tokens(self.end_tokens)
        return Answer(renderer, options, lossy, ends, self.encoder.token_bytes)
