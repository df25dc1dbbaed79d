"""Whisper's special tokens, and the prompts that are made of them."""

import dataclasses
from collections.abc import Sequence

from spec_jax.checkpoints.checkpoint import Presets
from spec_jax.errors import InputError, locating
from spec_jax.runtime.requests import TimestampIds
from spec_jax.speech.options import SpeechOptions
from spec_jax.text.decoder import TAKES_TEXT
from spec_jax.text.prompts import PromptEncoder, check_text

PROMPT_MARKS = 5  # The most special tokens in a prompt.
LEAST_MULTILINGUAL_SIZE = 51865  # The English models have one id fewer.
# Published tokenizers differ in the name of the token for no speech, which comes just before
# the one for no timestamps. Some lack the timestamps, which come just after it.
NAMES = ("endoftext", "startoftranscript", "translate", "transcribe", "startofprev", "notimestamps")


class Vocabulary:
    """Finds the tokens by their names.

    Args:
        encoder: The model's.
        presets: The checkpoint's.
    """

    def __init__(self, encoder: PromptEncoder, presets: Presets) -> None:
        if not encoder.takes_audio:
            raise InputError(TAKES_TEXT)
        tokenizer, vocab_size = encoder.tokenizer, encoder.vocab_size
        generation = presets.generation or {}
        self._tokenizer, pieces = tokenizer, tokenizer.vocabulary()
        self.context = encoder.context_length or 0
        # The most tokens of earlier text in a prompt. Half of the context is left for the output.
        self.most_earlier = self.context // 2 - 1
        ids = {piece[2:-2]: id_ for id_, piece in pieces.items() if piece.startswith("<|")}
        if missing := [name for name in NAMES if name not in ids]:
            raise InputError(f"{tokenizer.name} is not Whisper's: it lacks <|{missing[0]}|>")
        self.end, self.start, self._ids = ids["endoftext"], ids["startoftranscript"], ids
        self.no_speech, self.first_timestamp = ids["notimestamps"] - 1, ids["notimestamps"] + 1
        latest_start = generation.get("max_initial_timestamp_index")
        latest_start = vocab_size if latest_start is None else latest_start
        self.timestamp_ids = TimestampIds(self.first_timestamp, self.end, latest_start)
        self.languages: dict[str, int] = {}  # An English model has none.
        if generation.get("is_multilingual", vocab_size >= LEAST_MULTILINGUAL_SIZE):
            self.languages = {n: i for n, i in ids.items() if self.start < i < ids["translate"]}
        self._generation = generation if self.languages else {}

    def check(self, options: SpeechOptions) -> None:
        """Refuses options that no recording could be transcribed with."""
        self.with_saved(options)
        prompts = {"hotwords": options.hotwords, "initial_prompt": options.initial_prompt}
        counts = {name: len(self.prompt_ids(name, text)) for name, text in prompts.items() if text}
        if (count := sum(counts.values())) > (most := self.most_earlier):
            named = " with ".join(counts)
            raise InputError(f"{named} has {count} tokens, where the limit is {most}")

    def with_saved(self, options: SpeechOptions) -> SpeechOptions:
        """The options, with the checkpoint's language and task wherever the caller gave none."""
        self.language_of(options)  # So that the caller's mistake is not laid to the checkpoint.
        language = options.language or self._generation.get("language")
        task = options.task if options.is_task_given else self._generation.get("task")
        if language is None and task is None:  # Only then does transformers use the older setting.
            forced = dict(self._generation.get("forced_decoder_ids") or ())
            names = {id_: name for name, id_ in self._ids.items()}
            language = names.get(forced[1]) if forced.get(1) in self.languages.values() else None
            task = "translate" if forced.get(2) == self._ids["translate"] else None
        with locating("the checkpoint's generation_config.json"):
            options = dataclasses.replace(options, language=language, task=task or "transcribe")
            self.language_of(options)
        return options

    def language_of(self, options: SpeechOptions) -> str | None:
        """Its code, or None if it is to be detected."""
        code = (options.language or "").lower().removeprefix("<|").removesuffix("|>")
        if code == "auto":
            code = ""
        if code and code not in self.languages:
            from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

            code = TO_LANGUAGE_CODE.get(code, code)
        known = self.languages or ["en"]
        if code and code not in known:
            raise InputError(
                f"language is unknown: {options.language!r:.40}; "
                f"this model has {' '.join(sorted(known))}"
            )
        if options.task == "translate" and not self.languages:
            raise InputError("task cannot be translate, since this model knows only English")
        return code or (None if self.languages else "en")

    def prompt_ids(self, name: str, text: str | None) -> list[int]:
        """For the option of this `name`. A window is given at most `most_earlier` in all."""
        check_text(text := (text or "").strip())
        ids = self._tokenizer.encode(f" {text}", bare=True) if text else []
        if max(ids, default=0) >= self.end:
            raise InputError(f"{name} has one of Whisper's special tokens; leave it out")
        return ids

    def opening(self, earlier: Sequence[int]) -> list[int]:
        """A prompt, as far as the place at which the language or silence is told."""
        return [*([self._ids["startofprev"], *earlier] if earlier else []), self.start]

    def instruction(self, language: str, options: SpeechOptions) -> list[int]:
        """The rest of a prompt."""
        ids = [self.languages[language], self._ids[options.task]] if self.languages else []
        return ids if options.timestamps else [*ids, self._ids["notimestamps"]]

    def text(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode([token for token in tokens if token < self.end])


def language_name(code: str) -> str:
    """In English and in lower case, as in "german"."""
    from transformers.models.whisper.tokenization_whisper import LANGUAGES

    return str(LANGUAGES.get(code, code))
