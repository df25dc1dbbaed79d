"""The options that each row has of its own, checked. Importing this does not import JAX."""

import dataclasses
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

from spec_jax.declarations import OptionDoc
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
)
from spec_jax.runtime.shapes import BeamKind

SMALLEST, LARGEST = 1e-30, 1e30  # Well inside float32, where these are traced.
LENGTH_PENALTIES = {"transformers": 1.0, "t5x": 0.6}  # The default of each set of beam rules.
MAX_LENGTH_PENALTY = 8  # A length to a higher power could overflow.
RANGES = {"min_p": (0, 1), "frequency_penalty": (-2, 2), "presence_penalty": (-2, 2)}
MAX_BIAS = 100
# The options that are a list of ids, with the most that each may have.
TOKEN_LISTS = {
    "forced_bos_token_id": 1,
    "forced_eos_token_id": MAX_END_TOKENS,
    "suppress_tokens": MAX_SUPPRESSED_TOKENS,
    "begin_suppress_tokens": MAX_SUPPRESSED_TOKENS,
}
# These ban or force tokens. To `generate`, None means the checkpoint's, and [] means none.
TOKEN_RULES = ("bad_words_ids", *TOKEN_LISTS)


@dataclasses.dataclass(frozen=True)
class RowOptions:
    """How to decode one prompt. docs/reference.md describes each field at more length."""

    max_new_tokens: Annotated[int, OptionDoc("integer", "The most tokens in an answer.")] = 256
    temperature: Annotated[float, OptionDoc("float", "0 is greedy.")] = 0.0
    top_k: Annotated[
        int | None, OptionDoc("integer", "Sample among this many likeliest tokens.")
    ] = None
    top_p: Annotated[
        float | None,
        OptionDoc("float", "Sample among the likeliest tokens with this much probability."),
    ] = None
    seed: Annotated[int | None, OptionDoc("integer", "Makes sampling repeatable.")] = None
    min_new_tokens: Annotated[
        int, OptionDoc("integer", "No end token before this many others.")
    ] = 0
    repetition_penalty: Annotated[
        float, OptionDoc("float", "Above 1, tokens already used are less likely.")
    ] = 1.0
    no_repeat_ngram_size: Annotated[
        int, OptionDoc("integer", "No run of this many tokens occurs twice.")
    ] = 0
    logits_fn: Annotated[
        Callable[..., Any] | None, OptionDoc(None, "A `LogitsProcessor` of your own.")
    ] = None
    _: dataclasses.KW_ONLY
    num_beams: Annotated[
        int, OptionDoc("integer", "Above 1, beam search with this many hypotheses.")
    ] = 1
    length_penalty: Annotated[
        float | None,
        OptionDoc("float", "With beams, more favours longer answers. [1, or 0.6 for t5x]"),
    ] = None
    early_stopping: Annotated[
        bool | str,
        OptionDoc("string", "With beams: true, false or never, as in transformers."),
    ] = False
    beam_rules: Annotated[
        str, OptionDoc("string", "Whose beam search to reproduce: transformers or t5x.")
    ] = "transformers"
    bad_words_ids: Annotated[
        Sequence[Sequence[int]] | None,
        OptionDoc("json", "Runs of ids that must not be generated, as in [[5], [12, 7]]."),
    ] = None
    suppress_tokens: Annotated[
        Sequence[int] | None, OptionDoc("json", "Ids that must not be generated.")
    ] = None
    begin_suppress_tokens: Annotated[
        Sequence[int] | None, OptionDoc("json", "Ids that must not begin an answer.")
    ] = None
    forced_bos_token_id: Annotated[
        int | Sequence[int] | None, OptionDoc("json", "The id that must follow the start token.")
    ] = None
    forced_eos_token_id: Annotated[
        int | Sequence[int] | None,
        OptionDoc("json", "The id, or one of a list, that ends an answer at the token limit."),
    ] = None
    min_p: Annotated[
        float, OptionDoc("float", "Sample among tokens with this share of the top probability.")
    ] = 0.0
    frequency_penalty: Annotated[
        float, OptionDoc("float", "Taken from a token's logit for each time that it was generated.")
    ] = 0.0
    presence_penalty: Annotated[
        float, OptionDoc("float", "Taken from a token's logit once it has been generated.")
    ] = 0.0
    logit_bias: Annotated[
        Mapping[Any, float] | None, OptionDoc("json", 'Added to the logits, as in {"5": -100}.')
    ] = None
    renormalize_logits: Annotated[
        bool, OptionDoc("bool", "With beams, normalise again after tokens are banned.")
    ] = False
    ignore_eos: Annotated[bool, OptionDoc("bool", "Go on after an end token.")] = False
    top_logprobs: Annotated[
        int, OptionDoc("integer", "Report this many of the likeliest tokens at each place.")
    ] = 0
    record_rounds: Annotated[bool, OptionDoc(None, "Keep what each round did, to draw it.")] = False
    prompt_cache_key: Annotated[
        str | None, OptionDoc("string", "Prompts with different keys share no cached reading.")
    ] = None

    def __post_init__(self) -> None:
        check_whole_number("max_new_tokens", self.max_new_tokens, 1, MAX_NEW_TOKENS)
        if not _is_between(self.temperature, 0, LARGEST):
            raise InputError(
                f"temperature must be 0 (greedy) or a finite positive number, "
                f"not {self.temperature!r}"
            )
        if self.top_k is not None:
            check_whole_number("top_k", self.top_k, 0, 2**31 - 1)
        if self.top_p is not None and not (_is_between(self.top_p, 0, 1) and self.top_p > 0):
            raise InputError(f"top_p must be above 0 and at most 1, not {self.top_p!r}")
        if self.seed is not None:
            check_whole_number("seed", self.seed, 0, MAX_SEED)
        check_whole_number("min_new_tokens", self.min_new_tokens, 0, self.max_new_tokens)
        check_whole_number("no_repeat_ngram_size", self.no_repeat_ngram_size, 0, MAX_NGRAM)
        if not _is_between(self.repetition_penalty, 1e-6, 1e6):
            raise InputError(
                f"repetition_penalty must be a positive number, not {self.repetition_penalty!r}"
            )
        if self.logits_fn is not None and not callable(self.logits_fn):
            raise InputError(f"logits_fn must be a function, not {self.logits_fn!r}")
        for name, (least, most) in RANGES.items():
            if not _is_between(value := getattr(self, name), least, most):
                raise InputError(f"{name} must be from {least} to {most}, not {value!r:.60}")
        check_whole_number("top_logprobs", self.top_logprobs, 0, MAX_TOP_LOGPROBS)
        for name in ("ignore_eos", "renormalize_logits", "record_rounds"):
            if not isinstance(value := getattr(self, name), bool):
                raise InputError(f"{name} must be True or False, not {value!r:.60}")
        if not isinstance(key := self.prompt_cache_key, str | None):
            raise InputError(f"prompt_cache_key must be a string, not {key!r:.60}")
        self._check_beams()
        self._check_bad_words()
        self._check_logit_bias()
        for name, most in TOKEN_LISTS.items():
            if (ids := as_list(getattr(self, name))) is not None:
                ids = ids if isinstance(ids, list) else [ids]
                object.__setattr__(self, name, checked_ids(name, ids, most) if ids else ())
        for name, value in vars(self).items():  # NumPy's numbers are not JSON, and can overflow.
            if isinstance(value, numbers.Real) and type(value) not in (bool, int, float):
                plain: Any = int if isinstance(value, numbers.Integral) else float
                object.__setattr__(self, name, plain(value))

    def _check_bad_words(self) -> None:
        if self.bad_words_ids is None:
            return
        words = as_list(self.bad_words_ids)
        if not isinstance(words, list) or len(words) > MAX_BAD_WORDS:
            raise InputError(
                f"bad_words_ids must be a list of at most {MAX_BAD_WORDS} lists of ids"
            )
        checked = (checked_ids("each of bad_words_ids", word, MAX_NGRAM) for word in words)
        object.__setattr__(self, "bad_words_ids", tuple(checked))

    def _check_logit_bias(self) -> None:
        if (given := self.logit_bias) is None:
            return
        if not isinstance(given, Mapping) or len(given) > MAX_BIASED_TOKENS:
            raise InputError(f"logit_bias must map at most {MAX_BIASED_TOKENS} ids to numbers")
        biases = {}
        for key, bias in given.items():
            is_digits = isinstance(key, str) and key.isdecimal() and len(key) < 12  # As in JSON.
            (id_,) = checked_ids("logit_bias", [int(key) if is_digits else key], 1)
            if not _is_between(bias, -MAX_BIAS, MAX_BIAS) or id_ in biases:
                raise InputError(
                    f"logit_bias must give {id_} one number from -{MAX_BIAS} to {MAX_BIAS}"
                )
            biases[id_] = float(bias)
        object.__setattr__(self, "logit_bias", biases)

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
        check_whole_number("num_beams", self.num_beams, 1, MAX_BEAMS)
        if not isinstance(self.beam_rules, str) or self.beam_rules not in LENGTH_PENALTIES:
            raise InputError(f'beam_rules must be "transformers" or "t5x", not {self.beam_rules!r}')
        if not isinstance(self.early_stopping, bool) and self.early_stopping != "never":
            raise InputError(
                f'early_stopping must be True, False or "never", not {self.early_stopping!r}'
            )
        # With a negative alpha, T5X stops before its first step.
        least = 0 if self.beam_rules == "t5x" else -MAX_LENGTH_PENALTY
        penalty = self.length_penalty
        if penalty is not None and not _is_between(penalty, least, MAX_LENGTH_PENALTY):
            raise InputError(
                f"length_penalty must be from {least} to {MAX_LENGTH_PENALTY}, not {penalty!r}"
            )
        if self.beam_rules == "t5x" and self.early_stopping is True:
            raise InputError(
                "T5X's beam search stops only when no hypothesis can win; leave early_stopping out"
            )
        for name in ("ignore_eos", "top_logprobs", "record_rounds"):
            if self.beams and getattr(self, name):
                raise InputError(f"beam search has no {name}; leave one of the two out")
        if self.beams and self.temperature:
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


def as_list(values: Any) -> Any:
    """A list for an array or a tuple, and anything else as it is."""
    values = values.tolist() if hasattr(values, "tolist") else values
    return list(values) if isinstance(values, tuple | range) else values


def checked_ids(name: str, values: Any, most: int) -> tuple[int, ...]:
    ids = as_list(values)
    if not isinstance(ids, list) or not 1 <= len(ids) <= most:
        found = f"{len(ids)} ids" if isinstance(ids, list) else f"{values!r:.60}"
        raise InputError(f"{name} must be a list of 1 to {most} ids, not {found}")
    for id_ in ids:
        if type(id_) is not int or not 0 <= id_ < 2**31:  # The usual case needs no slow check.
            check_whole_number(f"an id in {name}", id_, 0, 2**31 - 1)
    return tuple(map(int, ids))


def _is_between(value: object, least: float, most: float) -> bool:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return False
    # A NumPy float would round the bounds to its own type, and in float16 `most` is infinite.
    return least <= (int(value) if isinstance(value, numbers.Integral) else float(value)) <= most
