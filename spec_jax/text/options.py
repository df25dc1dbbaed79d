"""The options of a call to `generate`, checked. Importing this does not import JAX."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from spec_jax.declarations import OptionDoc
from spec_jax.errors import InputError
from spec_jax.limits import (
    MAX_BEAMS,
    MAX_END_TOKENS,
    MAX_PROMPT_TOKENS,
    MAX_STOP_CHARACTERS,
    check_whole_number,
)
from spec_jax.runtime.options import RowOptions, as_list, checked_ids

SWITCHES = ("chat", "skip_special_tokens", "clean_up_tokenization_spaces", "generation_config")
# What to say of transformers' options that go by another name.
FOREIGN = {
    "do_sample": "to sample, give a temperature above 0",
    "max_length": "use max_new_tokens, or max_total_tokens to count as transformers does",
    "min_length": "use min_new_tokens, or min_total_tokens to count as transformers does",
    "stop_strings": "use stop",
    "truncation": "use truncate_to",
    "decoder_input_ids": "use prefix, without the start token",
    "assistant_model": "give it to load as the draft",
    "pad_token_id": "results are not padded, so leave it out",
}


@dataclasses.dataclass(frozen=True)
class Options(RowOptions):
    """A row's options, and those that concern text."""

    chat: Annotated[
        bool, OptionDoc("bool", "Put each prompt through the model's chat template.")
    ] = False
    stop: Annotated[
        str | Sequence[str] | None,
        OptionDoc("multi_string", "End the answer before this text. May be repeated."),
    ] = ()
    prefix: Annotated[
        str | Sequence[int] | None, OptionDoc("string", "What the answer must begin with.")
    ] = ""
    _: dataclasses.KW_ONLY
    num_return_sequences: Annotated[
        int, OptionDoc("integer", "This many of the best beams, or this many samples.")
    ] = 1
    eos_token_id: Annotated[
        int | Sequence[int] | None,
        OptionDoc("json", "The id that ends an answer, or a list. By default the checkpoint's."),
    ] = None
    skip_special_tokens: Annotated[
        bool, OptionDoc("bool", "False keeps special tokens, such as T5's sentinels, in the text.")
    ] = True
    clean_up_tokenization_spaces: Annotated[
        bool, OptionDoc("bool", "Remove spaces before punctuation, as transformers may.")
    ] = False
    prompt_prefix: Annotated[
        str, OptionDoc("string", 'Put before every prompt as it is, as in "summarize: ".')
    ] = ""
    truncate_to: Annotated[
        int | None, OptionDoc("integer", "Cut longer prompts to this many tokens.")
    ] = None
    max_total_tokens: Annotated[
        int | None, OptionDoc("integer", "transformers' max_length, beside max_new_tokens.")
    ] = None
    min_total_tokens: Annotated[int, OptionDoc("integer", "transformers' min_length.")] = 0
    generation_config: Annotated[
        bool, OptionDoc("bool", "Start from the checkpoint's own generation settings.")
    ] = False
    task: Annotated[
        str | None,
        OptionDoc("string", "Start from one of its task_specific_params, such as summarization."),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in SWITCHES:
            if not isinstance(value := getattr(self, name), bool):
                raise InputError(f"{name} must be True or False, not {value!r:.60}")
        if not isinstance(self.prompt_prefix, str):
            raise InputError(f"prompt_prefix must be a string, not {self.prompt_prefix!r:.60}")
        if self.truncate_to is not None:
            check_whole_number("truncate_to", self.truncate_to, 1, MAX_PROMPT_TOKENS)
        if self.max_total_tokens is not None:
            check_whole_number("max_total_tokens", self.max_total_tokens, 2, 2**31)
        check_whole_number("min_total_tokens", self.min_total_tokens, 0, 2**31)
        if (ends := as_list(self.eos_token_id)) is not None:
            ends = ends if isinstance(ends, list) else [ends]
            checked = checked_ids("eos_token_id", ends, MAX_END_TOKENS)
            object.__setattr__(self, "eos_token_id", checked)
        listed = isinstance(self.stop, str | list | tuple | None)
        if not listed or not all(isinstance(stop, str) and stop for stop in self.stops):
            raise InputError(f"stop must be a string or several, none empty, not {self.stop!r:.80}")
        # Copies, since decoding may begin long after the call that gave them.
        for name in ("stop", "prefix"):
            if isinstance(items := as_list(getattr(self, name)), list):
                object.__setattr__(self, name, tuple(items))
        if (longest := max(map(len, self.stops), default=0)) > MAX_STOP_CHARACTERS:
            raise InputError(
                f"a stop string has {longest:,} characters, where the limit is "
                f"{MAX_STOP_CHARACTERS:,}; use only its beginning"
            )
        self._check_sequences()

    def _check_sequences(self) -> None:
        check_whole_number("num_return_sequences", self.num_return_sequences, 1, MAX_BEAMS)
        if self.num_return_sequences > self.num_beams and not self.temperature:
            raise InputError(
                f"num_return_sequences={self.num_return_sequences} needs at least as many beams "
                f"(num_beams is {self.num_beams}), or sampling with a temperature"
            )
        if self.beams and self.stops:
            raise InputError(
                "stop strings are found in text, after a beam search has ranked its hypotheses; "
                "use either stop or beams"
            )

    def check_ids(self, vocab_size: int) -> None:
        super().check_ids(vocab_size)
        if (highest := max(self.end_tokens((0,)))) >= vocab_size:
            raise InputError(f"eos_token_id has {highest}; ids must be below {vocab_size}")

    def end_tokens(self, usual: tuple[int, ...]) -> tuple[int, ...]:
        """`usual` are the checkpoint's."""
        return self.eos_token_id if isinstance(self.eos_token_id, tuple) else usual

    def after(self, length: int) -> "Options":
        """With the limits on new tokens that the total ones set, after a text of this length."""
        if self.max_total_tokens is None and not self.min_total_tokens:
            return self
        room = self.max_total_tokens - length if self.max_total_tokens else self.max_new_tokens
        if room < 1:
            raise InputError(
                f"the prompt's {length} tokens leave no room in max_total_tokens (transformers' "
                f"max_length) of {self.max_total_tokens}; give max_new_tokens instead"
            )
        most = min(room, self.max_new_tokens)
        least = min(max(self.min_total_tokens - length, self.min_new_tokens), most)
        return dataclasses.replace(self, max_new_tokens=most, min_new_tokens=least)

    def check_streamable(self) -> None:
        if self.beams:
            raise InputError("a beam search knows its best text only at the end; use generate")
        if self.num_return_sequences > 1:
            raise InputError("a stream is one text; for several samples, use generate")

    @property
    def stops(self) -> Sequence[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or ()

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "Options":
        """As the constructor, but an unknown name is an InputError."""
        known = [field.name for field in dataclasses.fields(cls)]
        if unknown := sorted(keywords.keys() - set(known)):
            hint = FOREIGN.get(unknown[0], f"the options are {', '.join(known)}")
            raise InputError(f"unknown option {unknown[0]!r}; {hint}")
        return cls(**keywords)


def check_early(keywords: Mapping[str, Any]) -> None:
    """Checks options before a model is opened, unless they build on that model's own."""
    if not (keywords.get("generation_config") or keywords.get("task")):
        Options.from_keywords(keywords)
