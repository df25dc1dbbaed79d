"""The options that each row has of its own, checked. Importing this does not import JAX."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

from spec_jax.declarations import Check, Declared, OptionDoc, one_of
from spec_jax.errors import InputError
from spec_jax.limits import (
    MAX_BAD_WORDS,
    MAX_BEAMS,
    MAX_BIASED_TOKENS,
    MAX_END_TOKENS,
    MAX_NEW_TOKENS,
    MAX_NGRAM,
    MAX_SEED,
    MAX_SUPPRESSED_TOKENS,
    MAX_TOP_LOGPROBS,
    check_whole_number,
    real,
    whole,
)
from spec_jax.runtime.shapes import BeamKind

SMALLEST, LARGEST = 1e-30, 1e30  # Well inside float32, where these are traced.
LENGTH_PENALTIES = {"transformers": 1.0, "t5x": 0.6}  # The default of each set of beam rules.
MAX_LENGTH_PENALTY = 8  # A length to a higher power could overflow.
MAX_BIAS = 100
# The options that are a list of ids.
TOKEN_LISTS = (
    *("forced_bos_token_id", "forced_eos_token_id", "suppress_tokens", "begin_suppress_tokens"),
)
# These ban or force tokens. To `generate`, None means the checkpoint's, and [] means none.
TOKEN_RULES = ("bad_words_ids", *TOKEN_LISTS)


def as_list(values: Any) -> Any:
    """A list for an array or a tuple, and anything else as it is."""
    values = values.tolist() if hasattr(values, "tolist") else values
    return list(values) if isinstance(values, tuple | range) else values


def one_or_several(values: Any) -> list[Any]:
    """As `as_list`, but anything else becomes a list of one."""
    listed = as_list(values)
    return listed if isinstance(listed, list) else [listed]


def checked_ids(name: str, values: Any, most: int) -> tuple[int, ...]:
    ids = as_list(values)
    if not isinstance(ids, list) or not 1 <= len(ids) <= most:
        found = f"{len(ids)} ids" if isinstance(ids, list) else f"{values!r:.60}"
        raise InputError(f"{name} must be a list of 1 to {most} ids, not {found}")
    for id_ in ids:
        if type(id_) is not int or not 0 <= id_ < 2**31:  # The usual case needs no slow check.
            check_whole_number(f"an id in {name}", id_, 0, 2**31 - 1)
    return tuple(map(int, ids))


def id_list(most: int, may_be_empty: bool = True) -> Check:
    """An option's check that it is one id or a list of at most `most`. It keeps a tuple."""

    def check(name: str, value: Any) -> tuple[int, ...]:
        ids = one_or_several(value)
        return () if may_be_empty and not ids else checked_ids(name, ids, most)

    return check


def _check_bad_words(name: str, value: Any) -> tuple[tuple[int, ...], ...]:
    words = as_list(value)
    if not isinstance(words, list) or len(words) > MAX_BAD_WORDS:
        raise InputError(f"{name} must be a list of at most {MAX_BAD_WORDS} lists of ids")
    return tuple(checked_ids(f"each of {name}", word, MAX_NGRAM) for word in words)


def _check_biases(name: str, value: Any) -> dict[int, float]:
    if not isinstance(value, Mapping) or len(value) > MAX_BIASED_TOKENS:
        raise InputError(f"{name} must map at most {MAX_BIASED_TOKENS} ids to numbers")
    biases, check_bias = {}, real(-MAX_BIAS, MAX_BIAS)
    for key, bias in value.items():
        is_digits = isinstance(key, str) and key.isdecimal() and len(key) < 12  # As in JSON.
        (id_,) = checked_ids(name, [int(key) if is_digits else key], 1)
        if id_ in biases:
            raise InputError(f"{name} must give {id_} one number, and gives it two")
        biases[id_] = float(check_bias(f"{name} for {id_}", bias))
    return biases


check_temperature = real(0, LARGEST, "0 (greedy) or a finite positive number")


@dataclasses.dataclass(frozen=True)
class RowOptions(Declared):
    """How to decode one prompt. docs/reference.md describes each field at more length."""

    max_new_tokens: Annotated[int, "The most tokens in an answer.", whole(1, MAX_NEW_TOKENS)] = 256
    temperature: Annotated[float, "0 is greedy.", check_temperature] = 0.0
    top_k: Annotated[
        int | None, "Sample among this many likeliest tokens.", whole(0, 2**31 - 1)
    ] = None
    top_p: Annotated[
        float | None,
        "Sample among the likeliest tokens with this much probability.",
        real(math.ulp(0), 1, "above 0 and at most 1"),
    ] = None
    seed: Annotated[int | None, "Makes sampling repeatable.", whole(0, MAX_SEED)] = None
    min_new_tokens: Annotated[
        int, "No end token before this many others.", whole(0, MAX_NEW_TOKENS)
    ] = 0
    repetition_penalty: Annotated[
        float, "Above 1, tokens already used are less likely.", real(1e-6, 1e6)
    ] = 1.0
    no_repeat_ngram_size: Annotated[
        int, "No run of this many tokens occurs twice.", whole(0, MAX_NGRAM)
    ] = 0
    logits_fn: Annotated[
        Callable[..., Any] | None, OptionDoc(None, "A `LogitsProcessor` of your own.")
    ] = None
    _: dataclasses.KW_ONLY
    num_beams: Annotated[
        int, "Above 1, beam search with this many hypotheses.", whole(1, MAX_BEAMS)
    ] = 1
    length_penalty: Annotated[
        float | None,
        "With beams, more favours longer answers. [1, or 0.6 for t5x]",
        real(-MAX_LENGTH_PENALTY, MAX_LENGTH_PENALTY),
    ] = None
    early_stopping: Annotated[
        bool | str,
        "With beams: true, false or never, as in transformers.",
        one_of(True, False, "never"),
    ] = False
    beam_rules: Annotated[
        str, "Whose beam search to reproduce: transformers or t5x.", one_of(*LENGTH_PENALTIES)
    ] = "transformers"
    bad_words_ids: Annotated[
        Sequence[Sequence[int]] | None,
        "Runs of ids that must not be generated, as in [[5], [12, 7]].",
        _check_bad_words,
    ] = None
    suppress_tokens: Annotated[
        Sequence[int] | None, "Ids that must not be generated.", id_list(MAX_SUPPRESSED_TOKENS)
    ] = None
    begin_suppress_tokens: Annotated[
        Sequence[int] | None, "Ids that must not begin an answer.", id_list(MAX_SUPPRESSED_TOKENS)
    ] = None
    forced_bos_token_id: Annotated[
        int | Sequence[int] | None, "The id that must follow the start token.", id_list(1)
    ] = None
    forced_eos_token_id: Annotated[
        int | Sequence[int] | None,
        "The id, or one of a list, that ends an answer at the token limit.",
        id_list(MAX_END_TOKENS),
    ] = None
    min_p: Annotated[
        float, "Sample among tokens with this share of the top probability.", real(0, 1)
    ] = 0.0
    frequency_penalty: Annotated[
        float, "Taken from a token's logit for each time that it was generated.", real(-2, 2)
    ] = 0.0
    presence_penalty: Annotated[
        float, "Taken from a token's logit once it has been generated.", real(-2, 2)
    ] = 0.0
    logit_bias: Annotated[
        Mapping[Any, float] | None, 'Added to the logits, as in {"5": -100}.', _check_biases
    ] = None
    renormalize_logits: Annotated[bool, "With beams, normalise again after tokens are banned."] = (
        False
    )
    ignore_eos: Annotated[bool, "Go on after an end token."] = False
    top_logprobs: Annotated[
        int, "Report this many of the likeliest tokens at each place.", whole(0, MAX_TOP_LOGPROBS)
    ] = 0
    record_rounds: Annotated[bool, OptionDoc(None, "Keep what each round did, to draw it.")] = False
    prompt_cache_key: Annotated[
        str | None, "Prompts with different keys share nothing in the prefix cache."
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_whole_number("min_new_tokens", self.min_new_tokens, 0, self.max_new_tokens)
        if self.logits_fn is not None and not callable(self.logits_fn):
            raise InputError(f"logits_fn must be a function, not {self.logits_fn!r}")
        if self.beams:
            self._check_beams()

    def check_ids(self, vocab_size: int) -> None:
        """That the model has every id that these name. Suppressing one it lacks is harmless."""
        named = {name: self.token_list(name) for name in TOKEN_LISTS if "forced" in name}
        named["bad_words_ids"] = tuple(map(max, self.bad_words_ids or ()))
        named["logit_bias"] = tuple(self.logit_bias or ())
        for name, ids in named.items():
            if (highest := max(ids, default=0)) >= vocab_size:
                raise InputError(f"{name} has {highest}; ids must be below {vocab_size}")

    def token_list(self, name: str) -> tuple[int, ...]:
        """One of `TOKEN_LISTS`, which is empty if it is not set."""
        return getattr(self, name) or ()

    def _check_beams(self) -> None:
        # With a negative alpha, T5X stops before its first step.
        if self.beam_rules == "t5x" and (self.length_penalty or 0) < 0:
            raise InputError(
                f"length_penalty must be from 0 to {MAX_LENGTH_PENALTY} for t5x, "
                f"not {self.length_penalty}"
            )
        if self.beam_rules == "t5x" and self.early_stopping is True:
            raise InputError(
                "T5X's beam search stops only when no hypothesis can win; leave early_stopping out"
            )
        for name in ("ignore_eos", "top_logprobs", "record_rounds"):
            if getattr(self, name):
                raise InputError(f"beam search has no {name}; leave one of the two out")
        if self.temperature:
            raise InputError(
                "beam search takes the likeliest tokens and does not sample; leave temperature "
                "out, or draw several samples with num_return_sequences and no beams"
            )

    @property
    def beams(self) -> BeamKind | None:
        """None unless these ask for beam search. T5X's is one even with a single beam."""
        searches = self.num_beams > 1 or self.beam_rules == "t5x"
        return BeamKind(self.num_beams, self.beam_rules) if searches else None

    def check_lossless(self, lossy: bool) -> None:
        """`lossy` says whether the models were loaded with `lenience`."""
        if lossy and self.beams:
            raise InputError(
                "beam search keeps only what the target itself chooses, so lenience has no meaning "
                "for it; load without lenience"
            )

    @property
    def sampling(self) -> tuple[float, int, float, float]:
        """The temperature, top-k, top-p and min-p, as `Sampler` takes them."""
        if self.temperature == 0:
            return 0.0, 0, 1.0, 0.0
        top_p = max(self.top_p or 1, SMALLEST)
        return max(self.temperature, SMALLEST), self.top_k or 0, top_p, self.min_p
