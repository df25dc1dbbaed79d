"""The lines that `spec-jax generate` writes for a file of prompts."""

import dataclasses
import json
from collections.abc import Iterable, Iterator
from typing import Any

from spec_jax.data.prompt_files import Records
from spec_jax.data.prompt_records import Record, without_collisions
from spec_jax.text.options import Options
from spec_jax.text.result import Result, Stats

SEQUENCE = ("text", "tokens", "finish_reason", "score")  # What is written of each of several.
RARE = ("truncated", "unknown_characters", "lossy")  # Written only where they are set.
# Every key that a line may have. An input's other fields give way to these.
OWN_KEYS = {"prompt", "line", "item", "targets", "stats", "logprobs", "sequences", *SEQUENCE, *RARE}
OWN_KEYS |= {"top_logprobs"}

Answer = dict[str, Any]


def top_logprobs(result: Result) -> Answer:
    """If there are any: for each token, the likeliest as pairs of an id and its log-probability."""
    places = [list(place.items()) for place in result.top_logprobs]
    return {"top_logprobs": places} if places else {}


def answer_of(result: Result, options: Options, is_scored: bool = False) -> Answer:
    """The part of a line that does not come from the input."""
    answer: Answer = {
        "text": result.text,
        "tokens": result.tokens,
        "finish_reason": result.finish_reason,
        "stats": result.stats.as_dict(),
        "logprobs": result.logprobs,
    }
    answer |= top_logprobs(result) | ({"score": result.score} if is_scored else {})
    if options.beams or options.num_return_sequences > 1:
        sequences = [{key: getattr(each, key) for key in SEQUENCE} for each in result.sequences]
        answer |= {"score": result.score, "sequences": sequences}
    return answer | {key: value for key in RARE if (value := getattr(result, key))}


@dataclasses.dataclass
class AnswerLines:
    """Makes the lines, and keeps count of what went into them.

    Attributes:
        records: The prompts.
        as_text: Each line is the answer's text alone, and not JSON.
        ascii_only: Escape the other characters in JSON, as a terminal needs.
    """

    records: Records
    as_text: bool
    ascii_only: bool = False
    stats: Stats = dataclasses.field(default_factory=Stats)
    cut_short: int = 0  # Answers that reached the token limit.
    joined: int = 0  # Answers whose line breaks were written as spaces.

    def of(self, answers: Iterable[Answer]) -> Iterator[str]:
        """For the answers in order, as far as they go. A text file's blank lines stay blank."""
        line_count, written = self.records.line_count if self.as_text else None, 0
        for count, (answer, record) in enumerate(zip(answers, self.records, strict=False), 1):
            counts = (answer["stats"][field.name] for field in dataclasses.fields(Stats))
            self.stats += Stats(*counts)
            self.cut_short += answer["finish_reason"] == "length"
            if line_count:
                yield from [""] * (record.line - 1 - written)
                written = record.line
            yield self._text(answer) if self.as_text else self._json(record, answer)
            if line_count and count == len(self.records):
                yield from [""] * (line_count - written)

    def _text(self, answer: Answer) -> str:
        line = " ".join(answer["text"].splitlines())  # At every character that ends a line.
        self.joined += line != answer["text"]
        return line

    def _json(self, record: Record, answer: Answer) -> str:
        place = {"line": record.line, "item": record.item, "targets": record.target}
        entry = {"prompt": record.prompt} | answer | {k: v for k, v in place.items() if v}
        others = without_collisions(record.others, OWN_KEYS)
        return json.dumps(others | entry, ensure_ascii=self.ascii_only)
