"""Translates a document's sentences, and says where that went wrong."""

import dataclasses
import functools
import logging
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import regex

from spec_jax.checkpoints.checkpoint import Presets
from spec_jax.documents.markup import has_words, without_tags
from spec_jax.documents.masks import Attempt, Masked
from spec_jax.documents.passages import Document, Piece
from spec_jax.documents.scripts import UNSPACED, width
from spec_jax.documents.sentences import sentence_bounds, shares
from spec_jax.errors import InputError, locating
from spec_jax.spool import Spool
from spec_jax.text.language_pairs import LanguagePair, language_pair
from spec_jax.text.missing_letters import MissingLetters
from spec_jax.text.options import TRANSLATING, Options
from spec_jax.text.prompts import EncodedPrompt, PromptEncoder, check_text
from spec_jax.text.result import Result, Stats

if TYPE_CHECKING:
    from spec_jax.text.decoder import Decoder

log = logging.getLogger(__name__)

MAX_NEW_TOKENS = 512
LONGEST_SENTENCE = 200  # In tokens. Models were trained on few longer ones, and drop their ends.
# An answer's length is suspect outside these shares of a source that has so many characters.
SHORT_SHARE, LONG_SHARE, JUDGED_LENGTH = 0.5, 2.5, 40
BROKEN_WORD = regex.compile(r"(?<!\S)(\S+)([-\u00ad])\n(\w*)")
PLAIN_WORD = regex.compile(r"[\p{Ps}\p{Pi}\"]*\p{L}\p{Ll}+")  # Not a URL, say.
REASONS = {
    "length": "the translation stopped at the token limit, so its end may be missing",
    "pieces": "the model lost a placeholder or tag, so the text around it was translated in pieces",
    "split": "the sentence is too long for the model, so it was translated in parts",
    "copied": "words that the model cannot read were copied and not translated",
    "unknown": "the model cannot write a character, so that was guessed or marked as U+FFFD",
    "empty": "the model gave no translation, so the source was kept",
    "unchanged": "the model gave the source back",
    "long": "the translation is far longer than the source, so the model may have lost its way",
    "short": "the translation is under half as long as the source, so some may be missing",
}

Answer = dict[str, Any]  # A sentence's "text", "problems" and "stats", as a journal stores them.


class Problem(NamedTuple):
    """A sentence whose translation someone should look at."""

    line: int  # Of the source, where the sentence begins.
    kind: str  # One of `REASONS`.
    source: str

    def __str__(self) -> str:
        source = self.source if len(self.source) <= 70 else f"{self.source[:67]}..."
        return f"line {self.line}: {REASONS[self.kind]}: {source!r}"


@dataclasses.dataclass(frozen=True)
class Translation:
    """What `translate` returns."""

    text: str
    problems: list[Problem]
    stats: Stats

    def __str__(self) -> str:
        return self.text


class Sentence(NamedTuple):
    start: int  # In its passage.
    end: int
    text: str
    is_part: bool  # Of one that was too long.


def choose_pair(
    encoder: PromptEncoder, presets: Presets, keywords: Mapping[str, Any]
) -> LanguagePair:
    """Checks the options of `translate`, and makes those of `generate` from them."""
    if stray := sorted(keywords.keys() - set(TRANSLATING)):
        raise InputError(f"translate takes no {stray[0]}; its options are {', '.join(TRANSLATING)}")
    return language_pair(encoder, presets, {"max_new_tokens": MAX_NEW_TOKENS, **keywords})


class Translator:
    """A document's sentences as prompts. It needs no weights until `as_finished`.

    Args:
        document: What to translate.
        encoder: The model's.
        options: Made of the keywords that `choose_pair` gave.
        language: The document's, for splitting it into sentences.

    Attributes:
        sources: Each sentence that has words, once.
        prompts: One for each of the `sources`.
    """

    def __init__(
        self, document: Document, encoder: PromptEncoder, options: Options, language: str
    ) -> None:
        self._document, self._encoder = document, encoder.for_options(options)
        self._missing_letters = MissingLetters(encoder.tokenizer, encoder.spelling)
        self._masked: dict[str, Masked] = {}
        for passage in document.passages:
            with locating(f"line {passage.line_at(0)}"):
                check_text(passage.text)
        self._sentences = [
            [
                sentence
                for bounds in sentence_bounds(passage.text, language or "en")
                for sentence in self._fitting(passage.text, *bounds)
            ]
            for passage in document.passages
        ]
        texts = dict.fromkeys(each.text for own in self._sentences for each in own)
        self.sources = [text for text in texts if self._masked[text].has_words]
        firsts = (next(self._masked[text].attempts()).texts[0] for text in self.sources)
        self.prompts: Spool[EncodedPrompt] = Spool(map(self._encoder.encode, firsts))

    def as_finished(
        self,
        decoder: "Decoder",
        options: Options,
        batch_size: int | None = None,
        is_done: Callable[[int], bool] = lambda index: False,
    ) -> Iterator[tuple[int, Answer]]:
        """As `Decoder.as_finished`. Sentences that lost markup are tried again at the end."""
        attempts: dict[int, Iterator[Attempt]] = {}
        spent: dict[int, Stats] = {}

        def judged(
            index: int, attempt: Attempt, results: list[Result]
        ) -> Iterator[tuple[int, Answer]]:
            spent[index] = sum((each.stats for each in results), spent.get(index, Stats()))
            if answer := self._answer(self.sources[index], attempt, results):
                del attempts[index]
                yield index, answer | {"stats": dataclasses.asdict(spent.pop(index))}

        for index, result in decoder.as_finished(self.prompts, options, batch_size, None, is_done):
            attempts[index] = self._masked[self.sources[index]].attempts()
            yield from judged(index, next(attempts[index]), [result])
        while attempts:
            turn = {index: next(attempts[index]) for index in sorted(attempts)}
            texts = [(index, text) for index, attempt in turn.items() for text in attempt.texts]
            prompts = [self._encoder.encode(text) for _, text in texts]
            results = decoder.run(prompts, options, batch_size, [index for index, _ in texts])
            for index, attempt in turn.items():
                yield from judged(index, attempt, [next(results) for _ in attempt.texts])

    def translation(self, answers: Iterable[Answer]) -> Translation:
        """The whole document, from the answer to each of `prompts`."""
        answered = dict(zip(self.sources, answers, strict=True))
        pieces, problems = list[list[Piece]](), list[Problem]()
        for passage, sentences in zip(self._document.passages, self._sentences, strict=True):
            pieces.append([])
            for start, end, text, is_part in sentences:
                answer = answered.get(text, {"text": text, "problems": []})
                pieces[-1].append(Piece(start, end, answer["text"]))
                kinds = [*answer["problems"], *["split"] * is_part]
                kinds += ["copied"] * bool(self._masked[text].copied)
                problems += (Problem(passage.line_at(start), kind, text) for kind in kinds)
        stats = sum((Stats(**answer["stats"]) for answer in answered.values()), Stats())
        return Translation(self._document.render(pieces), problems, stats)

    def _fitting(
        self, passage: str, start: int, end: int, is_part: bool = False
    ) -> Iterator[Sentence]:
        """The sentence, or its halves for as long as it is too long."""
        text = BROKEN_WORD.sub(self._unbroken, passage[start:end]).replace("\n", "")
        if text not in self._masked:
            self._masked[text] = Masked(text, self._unknown_characters)
        attempts = self._masked[text].attempts() if self._masked[text].has_words else ()
        lengths = (self._length(each) for attempt in attempts for each in attempt.texts)
        if end - start < 2 or max(lengths, default=0) <= self._room:
            yield Sentence(start, end, text, is_part)
            return
        halves, middle = shares(passage[start:end], [1, 1]), (end - start) // 2
        for first, last in halves if len(halves) == 2 else [(0, middle), (middle, end - start)]:
            yield from self._fitting(passage, start + first, start + last, is_part=True)

    def _unbroken(self, found: regex.Match) -> str:
        """A word that a line's end broke. If it is simpler whole, the hyphen was not its own."""
        first, hyphen, second = found.groups()
        is_simpler = self._length(first + second) < self._length(first) + self._length(second)
        is_one_word = hyphen != "-" or (is_simpler and bool(PLAIN_WORD.fullmatch(first + second)))
        return str(first + ("" if is_one_word else "-") + second)

    def _length(self, text: str) -> int:
        return len(self._encoder.tokenizer.encode(text, bare=True))

    @functools.cached_property
    def _room(self) -> int:
        """The most tokens in a sentence. Half of a model's positions leaves its answer room too."""
        positions = self._encoder.prompt_positions or 2 * LONGEST_SENTENCE
        prefix = self._length(self._encoder.options.prompt_prefix)
        return min(LONGEST_SENTENCE, (positions - prefix) // 2)

    def _unknown_characters(self, text: str) -> str:
        return self._encoder.spelling.unknown_characters(text, ())

    def _answer(self, source: str, attempt: Attempt, results: Sequence[Result]) -> Answer | None:
        """None if the model lost some of the markup."""
        filled = [self._missing_letters.text(result.tokens) for result in results]
        texts = [" ".join((its or r.text).split()) for its, r in zip(filled, results, strict=True)]
        if (text := attempt.restore(texts)) is None:
            return None
        ours, theirs = without_tags(text), unicodedata.normalize("NFC", without_tags(source))
        is_comparable = len(theirs) >= JUDGED_LENGTH and not UNSPACED.search(ours)
        is_cut = any(result.finish_reason == "length" for result in results)
        found = {
            "length": is_cut,
            "pieces": attempt.in_pieces,
            "unknown": any(filled),
            "empty": not all(map(has_words, texts)),
            "unchanged": is_comparable and ours == theirs,
            "long": not is_cut and width(ours) > LONG_SHARE * max(width(theirs), JUDGED_LENGTH),
            "short": is_comparable and not is_cut and width(ours) < SHORT_SHARE * width(theirs),
        }
        if found["empty"] and not attempt.in_pieces:
            return {"text": source, "problems": ["empty"]}
        return {"text": text, "problems": [kind for kind in found if found[kind]]}


def warn_of(problems: Iterable[Problem], name: str | None = None) -> None:
    """`name` is the document's."""
    for problem in problems:
        log.warning("%s%s", f"{name}, " if name else "", problem)
