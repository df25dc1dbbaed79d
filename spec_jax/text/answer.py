"""One request's updates, gathered into a result."""

from collections.abc import Sequence

from spec_jax.core.loop import Source, Status
from spec_jax.errors import DecodingError
from spec_jax.runtime.requests import Beams, Hypothesis, Update
from spec_jax.text.options import Options
from spec_jax.text.rendering import Renderer
from spec_jax.text.result import Result, Stats
from spec_jax.text.rounds import Rounds
from spec_jax.text.stops import StopWatcher, watchers
from spec_jax.text.token_bytes import TokenBytes

SOURCE_NAMES = {source.value: source.name.lower() for source in Source}


class Answer:
    """Collects tokens until the request ends or meets a stop string.

    Args:
        renderer: Makes its text.
        options: The request's.
        lossy: Whether `lenience` is in use.
        end_tokens: Those of the request.
        token_bytes: For `record_rounds`.
    """

    def __init__(
        self,
        renderer: Renderer,
        options: Options,
        lossy: bool = False,
        end_tokens: Sequence[int] = (),
        token_bytes: TokenBytes | None = None,
    ) -> None:
        self.tokens: list[int] = []
        self.status = Status.RUNNING
        self.renderer, self.stops = renderer, options.stops
        self._options, self._lossy = options, lossy
        self._watchers = watchers(renderer, options.stops)
        self._logprobs: list[float] = []
        self._sources: list[int] = []
        self._top_logprobs: list[dict[int, float]] = []
        self._rejected: list[int] = []
        self._token_bytes = token_bytes
        self._drafted = self._cached_tokens = self._alternatives = 0
        self.end_tokens = end_tokens
        self._beams: Beams | None = None
        self._text_before_stop: str | None = None

    def add(self, update: Update) -> None:
        """Takes the tokens up to the one that completes a stop string, or else all."""
        count, self.status = len(update.tokens), update.status
        # What was chosen from NaN logits is no part of the text.
        spoken = count - (update.status == Status.NOT_FINITE) if self._watchers else 0
        for taken, token in enumerate(update.tokens[:spoken], 1):
            seeing = [watcher for watcher in self._watchers if watcher.sees_stop(token)]
            if seeing and self._cut(seeing, update.tokens[:taken]):
                count, self.status = taken, Status.STOP
                break
        self.tokens += update.tokens[:count]
        self._logprobs += update.logprobs[:count]
        self._sources += update.sources[:count]
        self._top_logprobs += update.top_logprobs[:count]
        self._rejected += update.rejected[:count]
        self._drafted, self._beams = update.drafted, update.beams
        self._cached_tokens, self._alternatives = update.cached_tokens, update.alternatives

    def result(self) -> Result:
        """Once the status is no longer RUNNING."""
        if self.status == Status.NOT_FINITE:
            if name := self._options.grammar_option:
                raise DecodingError(
                    f"no token could follow under {name}: it clashes with another option, such as "
                    "no_repeat_ngram_size, or the target gave NaN logits"
                )
            raise DecodingError(
                "the target gave NaN or infinite logits, or the logits processors left no token "
                "to choose; check its weights and the options"
            )
        if (beams := self._beams) is not None:
            best = beams.hypotheses[: self._options.num_return_sequences]
            return Result.first_of([self._of_hypothesis(each, beams) for each in best])
        whole = Hypothesis(self.tokens, self._logprobs, sum(self._logprobs))
        stats = Stats.of_sources(self._sources, self._drafted, self._alternatives)
        return Result.first_of(
            [self._result(whole, self.status == Status.STOP, stats, self._sources)]
        )

    def _of_hypothesis(self, hypothesis: Hypothesis, beams: Beams) -> Result:
        tokens, stats = hypothesis.tokens, Stats.of_beams(beams, self._drafted)
        has_ended = tokens[-1] in self.end_tokens
        return self._result(hypothesis, has_ended, stats, beams.sources[: len(tokens)])

    def _result(
        self, output: Hypothesis, has_ended: bool, stats: Stats, sources: list[int]
    ) -> Result:
        options, tokens, text = self._options, output.tokens, self._text_before_stop
        if text is None:
            text = self.renderer.text(tokens[:-1] if has_ended and self.hides_end_token else tokens)
            # An answer that was forced to end has an end token, but was cut short all the same.
            has_ended &= not (options.forced_eos_token_id and len(tokens) == options.max_new_tokens)
        names, rounds = [SOURCE_NAMES[source] for source in sources], None
        if options.record_rounds and self._token_bytes:
            rounds = Rounds.of(tokens, names, self._rejected, self._token_bytes)
        return Result(
            text=self.renderer.tidy(text),
            tokens=tokens,
            finish_reason="stop" if has_ended else "length",
            stats=stats,
            logprobs=output.logprobs,
            sources=names,
            rounds=rounds,
            seed=options.seed,
            lossy=self._lossy,
            score=output.score,
            top_logprobs=self._top_logprobs,
            cached_tokens=self._cached_tokens,
        )

    @property
    def hides_end_token(self) -> bool:
        """A chat's end token is no part of what was said, even if it is not marked as special."""
        options = self._options
        return options.skip_special_tokens and bool(options.chat or options.grammar_option)

    def _cut(self, seeing: list[StopWatcher], new_tokens: list[int]) -> bool:
        texts = [each.text_before_stop(self.tokens + new_tokens, self.renderer) for each in seeing]
        self._text_before_stop = min((t for t in texts if t is not None), key=len, default=None)
        return self._text_before_stop is not None
