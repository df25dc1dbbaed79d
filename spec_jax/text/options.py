"""The options of a call to `generate`, checked. Importing this does not import JAX."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar

from spec_jax.declarations import Check, OptionDoc
from spec_jax.errors import InputError
from spec_jax.limits import (
    MAX_BEAMS,
    MAX_END_TOKENS,
    MAX_GRAMMAR_CHARACTERS,
    MAX_PROMPT_TOKENS,
    MAX_STOP_CHARACTERS,
    whole,
)
from spec_jax.runtime.options import RowOptions, as_list, id_list
from spec_jax.text.tools import required_functions

GRAMMARS = ("json_schema", "regex", "choices")
# The options that change the logits, each with the value at which it does not.
LOGITS_OPTIONS: dict[str, Any] = {
    **dict.fromkeys(("min_new_tokens", "min_total_tokens", "no_repeat_ngram_size"), 0),
    **dict.fromkeys(("frequency_penalty", "presence_penalty"), 0),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens"), ()),
    "repetition_penalty": 1,
    "logit_bias": {},
    "logits_fn": None,
}
# The options that have a meaning for `score`.
TRANSLATING = (  # The options of `translate`.
    *("source_language", "target_language", "prompt_prefix", "generation_config", "max_new_tokens"),
    *("num_beams", "length_penalty", "early_stopping", "beam_rules", "renormalize_logits"),
    *("temperature", "top_k", "top_p", "min_p", "seed"),
    *("repetition_penalty", "no_repeat_ngram_size", "bad_words_ids", "suppress_tokens"),
)
SCORING = (
    *("top_logprobs", "chat", "tools", "chat_template_kwargs", "prompt_prefix", "truncate_to"),
    *("skip_special_tokens", "prompt_cache_key", "source_language", "target_language"),
)


def _json(kind: type, described: str) -> Check:
    """An option's check that copies it through JSON, which also shows that it can be stored."""

    def check(name: str, value: Any) -> Any:
        try:
            text = json.dumps(value, allow_nan=False, ensure_ascii=False)
            copied = json.loads(text.encode())
        except (TypeError, ValueError, RecursionError):
            copied = None
        if not isinstance(copied, kind):
            raise InputError(f"{name} must be {described}, not {value!r:.60}")
        if len(text) > MAX_GRAMMAR_CHARACTERS:
            raise InputError(
                f"{name} has {len(text):,} characters; the limit is {MAX_GRAMMAR_CHARACTERS:,}"
            )
        return copied

    return check


_check_object = _json(dict, "a dictionary that is valid JSON")


def _copied(name: str, value: Any) -> Any:
    """Makes a tuple of a list or an array, since decoding may begin long after the call."""
    return tuple(items) if isinstance(items := as_list(value), list) else value


@dataclasses.dataclass(frozen=True)
class Options(RowOptions):
    """A row's options, and those that concern text."""

    # What to say of transformers' options that go by another name.
    FOREIGN: ClassVar = {
        "do_sample": "to sample, give a temperature above 0",
        "max_length": "use max_new_tokens, or max_total_tokens to count as transformers does",
        "min_length": "use min_new_tokens, or min_total_tokens to count as transformers does",
        "stop_strings": "use stop",
        "truncation": "use truncate_to",
        "decoder_input_ids": "use prefix, without the start token",
        "assistant_model": "give it to load as the draft",
        "pad_token_id": "results are not padded, so leave it out",
    }

    chat: Annotated[bool, "Put each prompt through the model's chat template."] = False
    stop: Annotated[
        str | Sequence[str] | None,
        OptionDoc("multi_string", "End the answer before this text. May be repeated."),
        _copied,
    ] = ()
    prefix: Annotated[str | Sequence[int] | None, "What the answer must begin with.", _copied] = ""
    _: dataclasses.KW_ONLY
    num_return_sequences: Annotated[
        int, "This many of the best beams, or this many samples.", whole(1, MAX_BEAMS)
    ] = 1
    eos_token_id: Annotated[
        int | Sequence[int] | None,
        "The id that ends an answer, or a list. By default the checkpoint's.",
        id_list(MAX_END_TOKENS, may_be_empty=False),
    ] = None
    skip_special_tokens: Annotated[
        bool, "False keeps special tokens, such as T5's sentinels, in the text."
    ] = True
    clean_up_tokenization_spaces: Annotated[
        bool, "Remove spaces before punctuation, as transformers may."
    ] = False
    prompt_prefix: Annotated[str, 'Put before every prompt as it is, as in "summarize: ".'] = ""
    truncate_to: Annotated[
        int | None, "Cut longer prompts to this many tokens.", whole(1, MAX_PROMPT_TOKENS)
    ] = None
    max_total_tokens: Annotated[
        int | None, "transformers' max_length, beside max_new_tokens.", whole(2, 2**31)
    ] = None
    min_total_tokens: Annotated[int, "transformers' min_length.", whole(0, 2**31)] = 0
    generation_config: Annotated[bool, "Start from the checkpoint's own generation settings."] = (
        False
    )
    task: Annotated[
        str | None, "Start from one of its task_specific_params, such as summarization."
    ] = None
    source_language: Annotated[str | None, "For a multilingual translator, by its own code."] = None
    target_language: Annotated[str | None, "The language to write, by the same codes."] = None
    json_schema: Annotated[
        Mapping[str, Any] | None, "The answer is JSON that fits this schema.", _check_object
    ] = None
    regex: Annotated[
        str | None, "The whole answer matches this regular expression.", _json(str, "a string")
    ] = None
    choices: Annotated[
        Sequence[str] | None,
        'The answer is one of these, as in ["yes", "no"].',
        _json(list, "a list of strings"),
    ] = None
    prediction: Annotated[str | None, "Text that the answer will probably resemble."] = None
    tools: Annotated[
        Sequence[Mapping[str, Any]] | None,
        "For a chat: functions that it may call, as OpenAI's protocol has them.",
        _json(list, "a list that is valid JSON"),
    ] = None
    tool_choice: Annotated[str, "auto, none, required, or the name of the function to call."] = (
        "auto"
    )
    chat_template_kwargs: Annotated[
        Mapping[str, Any] | None, "Variables for the chat template.", _check_object
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        listed = isinstance(self.stop, str | tuple | None)
        if not listed or not all(isinstance(stop, str) and stop for stop in self.stops):
            raise InputError(f"stop must be a string or several, none empty, not {self.stop!r:.80}")
        if (longest := max(map(len, self.stops), default=0)) > MAX_STOP_CHARACTERS:
            raise InputError(
                f"a stop string has {longest:,} characters, where the limit is "
                f"{MAX_STOP_CHARACTERS:,}; use only its beginning"
            )
        self._check_sequences()
        self._check_structure()

    def _check_structure(self) -> None:
        if self.choices is not None and set(map(type, self.choices)) != {str}:
            raise InputError(f"choices must be a list of strings, not {self.choices!r:.60}")
        if (self.tools or self.chat_template_kwargs) and not self.chat:
            raise InputError("tools and chat_template_kwargs go to the chat template; add chat")
        changing = ["prefix", "ignore_eos", "clean_up_tokenization_spaces", "stop"]
        if self.grammar_option and (clash := [name for name in changing if getattr(self, name)]):
            raise InputError(f"{clash[0]} could break the text that {self.grammar_option} asks for")
        for name, neutral in LOGITS_OPTIONS.items() if self.ranks_choices else ():
            if getattr(self, name) not in (None, neutral):
                raise InputError(
                    f"{name} cannot go with greedy choices, which are ranked by the model's own "
                    "probabilities; leave it out, or give the choices as a regex"
                )

    @property
    def ranks_choices(self) -> bool:
        """Whether the answer is found by scoring each of `choices`, and not token by token."""
        return self.choices is not None and not self.temperature and not self.beams

    @property
    def grammar_option(self) -> str | None:
        """The name of the one option, if any, that holds the answer to a grammar."""
        given = [name for name in GRAMMARS if getattr(self, name) is not None]
        if required_functions(self.tools, self.tool_choice):
            # A schema is for the text of an answer, and a call has none.
            given = [name for name in given if name != "json_schema"] + ["tool_choice"]
        if len(given) > 1:
            raise InputError(f"give only one of {' and '.join(given)}")
        return next(iter(given), None)

    @property
    def offered_tools(self) -> Sequence[Mapping[str, Any]] | None:
        """Those that the model is told of, and may call."""
        return None if self.tool_choice == "none" else self.tools

    def for_scoring(self, tokens: int) -> "Options":
        """For a target of this many tokens, which are then forced."""
        kept = {name: getattr(self, name) for name in (*SCORING, "record_rounds")}
        return Options(max_new_tokens=tokens, ignore_eos=True, **kept)

    def _check_sequences(self) -> None:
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


def check_early(keywords: Mapping[str, Any]) -> None:
    """Checks options before a model is opened, unless they build on that model's own."""
    if not (keywords.get("generation_config") or keywords.get("task")):
        Options.from_keywords(keywords)


def check_for_scoring(keywords: Mapping[str, Any]) -> None:
    if stray := sorted(keywords.keys() - set(SCORING)):
        raise InputError(f"scoring takes no {stray[0]}; its options are {', '.join(SCORING)}")
