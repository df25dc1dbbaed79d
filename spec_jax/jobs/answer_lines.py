"""The lines that `spec-jax generate` writes for a file of prompts."""

import codecs
import dataclasses
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from spec_jax.data.prompt_files import Records
from spec_jax.data.prompt_records import Record, without_collisions
from spec_jax.jobs.answer_table import table_lines
from spec_jax.text.options import Options
from spec_jax.text.result import COUNTS, Result, Stats

SEQUENCE = ("text", "tokens", "finish_reason", "score")  # What is written of each of several.
RARE = ("truncated", "unknown_characters", "lossy")  # Written only where they are set.
# Every key that a line may have. An input's other fields give way to these.
OWN_KEYS = {"prompt", "line", "item", "targets", "stats", "logprobs", "sequences", *SEQUENCE, *RARE}
OWN_KEYS |= {"top_logprobs"}
TABLES = ("csv", "tsv")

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


def json_array(objects: Iterable[str], total: int) -> Iterator[str]:
    """The lines of an array of `total` objects, as far as they go."""
    for count, line in enumerate(objects, 1):
        if count == 1:
            yield "["
        yield from [line, "]"] if count == total else [f"{line},"]


def line_encoder(records: Records, form: str) -> Callable[[str], bytes]:
    """Gives the bytes of each line of one file in turn, with its end.

    A table is saved as its input was. Half a surrogate pair, which only JSON can have brought, is
    written as JSON escapes it.
    """
    encoding = records.encoding if form in TABLES else "utf-8"
    end = records.table.line_end if form in TABLES and records.table else "\n"
    encoder = codecs.getincrementalencoder(encoding)("backslashreplace")
    return lambda line: encoder.encode(line + end)


@dataclasses.dataclass
class AnswerLines:
    """Makes the lines, and keeps count of what went into them.

    Attributes:
        records: The prompts.
        form: "jsonl", "json", "text", "csv" or "tsv".
        sequences: How many answers each prompt has.
        is_scored: The answers are the scores of the records' targets.
        ascii_only: Escape the other characters in JSON, as a terminal needs.
    """

    records: Records
    form: str
    sequences: int = 1
    is_scored: bool = False
    ascii_only: bool = False
    stats: Stats = dataclasses.field(default_factory=Stats)
    cut_short: int = 0  # Answers that reached the token limit.
    joined: int = 0  # Answers whose line breaks were written as spaces.

    def of(self, answers: Iterable[Answer]) -> Iterator[str]:
        """For the answers in order, as far as they go. No line comes before the first answer."""
        # The answers come first in the zip, so that what gives them is run to its end.
        answered = zip(map(self._counted, answers), self.records, strict=False)
        pairs = ((record, answer) for answer, record in answered)
        if self.form in TABLES:
            cells = (self._cells(record, answer) for record, answer in pairs)
            return table_lines(self.records, self._columns(), cells, self.form == "tsv")
        if self.form == "text":
            return self._text(pairs)
        objects = (self._json(record, answer) for record, answer in pairs)
        return json_array(objects, len(self.records)) if self.form == "json" else objects

    def _counted(self, answer: Answer) -> Answer:
        self.stats += Stats(*(answer["stats"][name] for name in COUNTS))
        self.cut_short += answer["finish_reason"] == "length"
        return answer

    def _columns(self) -> list[str]:
        if self.sequences > 1:
            return [f"answer_{number + 1}" for number in range(self.sequences)]
        return ["score" if self.is_scored else "answer"]

    def _cells(self, record: Record, answer: Answer) -> list[str]:
        if not record.prompt.strip():  # In a spreadsheet it looks empty.
            return []
        if self.is_scored:
            return [repr(answer["score"])]
        return [each["text"] for each in answer.get("sequences", [answer])]

    def _text(self, pairs: Iterable[tuple[Record, Answer]]) -> Iterator[str]:
        """A text file's blank lines stay blank."""
        line_count, written = self.records.line_count, 0
        for count, (record, answer) in enumerate(pairs, 1):
            if line_count:
                yield from [""] * (record.line - 1 - written)
                written = record.line
            line = " ".join(answer["text"].splitlines())  # At every character that ends a line.
            self.joined += line != answer["text"]
            yield line
            if line_count and count == len(self.records):
                yield from [""] * (line_count - written)

    def _json(self, record: Record, answer: Answer) -> str:
        place = {"line": record.line, "item": record.item, "targets": record.target}
        entry = {"prompt": record.prompt} | answer | {k: v for k, v in place.items() if v}
        others = without_collisions(record.others, OWN_KEYS)
        return json.dumps(others | entry, ensure_ascii=self.ascii_only)
