"""How a multilingual translator is told its two languages: by a token for each."""

import functools
import re

from spec_jax.errors import InputError
from spec_jax.text.options import Options
from spec_jax.text.tokenizer import Tokenizer

# As mBART, NLLB, M2M100 and Marian write them.
LANGUAGE_TOKEN = re.compile(r"([a-z]{2}_[A-Z]{2})|([a-z]{3}_[A-Z][a-z]{3})|__(\w{2,3})__|>>(\w+)<<")


class Languages:
    """Finds them in a tokenizer. Most models have none.

    Args:
        tokenizer: The model's.
        start_token: The first token of its decoder, or None if it has no encoder.
    """

    def __init__(self, tokenizer: Tokenizer, start_token: int | None) -> None:
        self._tokenizer, self._start_token = tokenizer, start_token

    @functools.cached_property
    def _ids(self) -> dict[str, int]:
        special = set(getattr(self._tokenizer, "special_pieces", ()))
        pieces = self._tokenizer.vocabulary() if self._start_token is not None else {}
        marks = ((id_, each) for id_, each in pieces.items() if each in special or each[:2] == ">>")
        found = ((id_, LANGUAGE_TOKEN.fullmatch(piece)) for id_, piece in marks)
        return {match[match.lastindex or 0]: id_ for id_, match in found if match}

    @functools.cached_property
    def _source_place(self) -> int | None:
        """Of the source language's token in a prompt: first or last. Marian's prompts have none."""
        around, ids = self._tokenizer.encode("") if self._ids else [], self._ids.values()
        return next((place for place in (0, -1) if around and around[place] in ids), None)

    @property
    def codes(self) -> list[str]:
        """The model's own, for the languages that have a token."""
        return list(self._ids)

    @property
    def names_source(self) -> bool:
        """Whether the model is told the language of its prompt too."""
        return self._source_place is not None

    @property
    def _is_in_prompt(self) -> bool:
        """Whether the target language is named at the start of the prompt, as Marian has it."""
        return bool(self._ids) and self._source_place is None

    def prompt(self, ids: list[int], options: Options) -> list[int]:
        """A text's ids with the options' languages, in place of the tokenizer's default."""
        if self._source_place is not None:
            ids = list(ids)
            ids[self._source_place] = self._find("source_language", options.source_language)
        elif self._is_in_prompt and (options.target_language or ids[0] not in self._ids.values()):
            return [self._find("target_language", options.target_language), *ids]
        return ids

    def first_token(self, options: Options) -> int | None:
        """The token that must begin the output, if the options or the model call for one."""
        if options.source_language and self._source_place is None:
            raise InputError("this model is not told its source; leave source_language out")
        if options.target_language and not self._ids:
            raise InputError("this model has one target language; leave target_language out")
        if self._source_place is None or self.start_token(options) is not None:
            return None
        # The checkpoint or the caller may have chosen it by its id, or have chosen none.
        if options.target_language is None and options.forced_bos_token_id is not None:
            return None
        return self._find("target_language", options.target_language)

    def start_token(self, options: Options) -> int | None:
        """The target language's token, if the decoder starts with it, as in the first mBART."""
        if self._source_place is None:
            return None
        needs_one = self._lacks_start_token and not options.forced_bos_token_id
        is_saved = self._start_token in self._ids.values()
        if is_saved and not options.target_language:
            return self._start_token
        if is_saved or (needs_one and options.target_language):
            return self._find("target_language", options.target_language)
        return None

    @functools.cached_property
    def _lacks_start_token(self) -> bool:
        """Whether it is the first mBART, which was trained with no start token of its own.

        Its prompts end in `</s>` and their language. So do an old NLLB's, which starts with `</s>`.
        """
        return self._source_place == -1 and self._start_token not in self._tokenizer.encode("")

    def target(self, ids: list[int], options: Options) -> list[int]:
        """A whole answer's ids, from those that its text has as a prompt."""
        if self._source_place is None:
            return ids
        return [*self.first_tokens(options), *(ids[1:] if self._source_place == 0 else ids[:-1])]

    def first_tokens(self, options: Options) -> list[int]:
        """The language's token, or else the checkpoint's forced one, if there is either."""
        first = self.first_token(options)
        return list(options.token_list("forced_bos_token_id")) if first is None else [first]

    def _find(self, option: str, code: str | None) -> int:
        if code not in self._ids:
            problem = f"is unknown: {code!r:.40}" if code else "is needed by this model"
            raise InputError(f"{option} {problem}; its languages are {' '.join(sorted(self._ids))}")
        return self._ids[code]
