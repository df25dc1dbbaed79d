"""The options of a call to `generate`, checked."""

import dataclasses
import numbers
import secrets
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from spec_jax.core import controls
from spec_jax.core.protocols import Control, Settings
from spec_jax.core.sampling import Sampler
from spec_jax.errors import InputError
from spec_jax.limits import MAX_NEW_TOKENS, MAX_NGRAM, MAX_SEED, check_whole_number
from spec_jax.runtime.engine import SHORTEST_BUCKET, bucket
from spec_jax.text.prompts import PromptEncoder

SMALLEST, LARGEST = 1e-30, 1e30  # Well inside float32, where these are traced.


@dataclasses.dataclass(frozen=True)
class Options:
    max_new_tokens: int = 256
    temperature: float = 0.0  # 0 is greedy.
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None  # None: a new one for each call.
    chat: bool = False
    min_new_tokens: int = 0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    stop: str | Sequence[str] = ()
    prefix: str | Sequence[int] = ""  # What the output must begin with.
    logits_fn: Callable[..., Any] | None = None  # A `core.protocols.Control`.

    def __post_init__(self) -> None:
        check_whole_number("max_new_tokens", self.max_new_tokens, 1, MAX_NEW_TOKENS)
        if not _is_real(self.temperature) or not 0 <= self.temperature <= LARGEST:
            raise InputError(
                f"temperature must be 0 (greedy) or a finite positive number, "
                f"not {self.temperature!r}"
            )
        if self.top_k is not None:
            check_whole_number("top_k", self.top_k, 0, 2**31 - 1)
        if self.top_p is not None and not (_is_real(self.top_p) and 0 < self.top_p <= 1):
            raise InputError(f"top_p must be above 0 and at most 1, not {self.top_p!r}")
        if self.seed is not None:
            check_whole_number("seed", self.seed, 0, MAX_SEED)
        if not isinstance(self.chat, bool):
            raise InputError(f"chat must be True or False, not {self.chat!r}")
        check_whole_number("min_new_tokens", self.min_new_tokens, 0, self.max_new_tokens)
        check_whole_number("no_repeat_ngram_size", self.no_repeat_ngram_size, 0, MAX_NGRAM)
        if not (_is_real(self.repetition_penalty) and 1e-6 <= self.repetition_penalty <= 1e6):
            raise InputError(
                f"repetition_penalty must be a positive number, not {self.repetition_penalty!r}"
            )
        listed = isinstance(self.stop, str | list | tuple)
        if not listed or not all(isinstance(stop, str) and stop for stop in self.stops):
            raise InputError(f"stop must be a string or several, none empty, not {self.stop!r}")
        if self.logits_fn is not None and not callable(self.logits_fn):
            raise InputError(f"logits_fn must be a function, not {self.logits_fn!r}")

    @property
    def stops(self) -> Sequence[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> "Options":
        """Checks the options, and settles on a seed if sampling needs one."""
        known = [field.name for field in dataclasses.fields(cls)]
        if unknown := sorted(keywords.keys() - set(known)):
            raise InputError(f"unknown option {unknown[0]!r}; the options are {', '.join(known)}")
        options = cls(**keywords)
        if options.seed is None and options.temperature > 0:
            return dataclasses.replace(options, seed=secrets.randbits(32))
        return options

    def settings(self, end_tokens: tuple[int, ...], encoder: PromptEncoder) -> Settings:
        """In fixed types, so that 1 and 1.0 share a compilation."""
        sampler = Sampler(
            np.float32(max(self.temperature, SMALLEST) if self.temperature else 0),
            np.int32(self.top_k or 0),
            np.float32(max(self.top_p or 1, SMALLEST)),
        )
        words = np.array(divmod(int(self.seed or 0), 2**32), np.uint32)
        key = jax.random.wrap_key_data(jax.device_put(words), impl="threefry2x32")
        ends = np.array(end_tokens, np.int32)
        edits = self._controls(ends, encoder)
        return Settings(np.int32(self.max_new_tokens), ends, sampler, key, controls=edits)

    def _controls(self, ends: np.ndarray, encoder: PromptEncoder) -> tuple[Control, ...]:
        """Only those in use, since each is part of the compiled program."""
        used: list[Control] = []
        if self.repetition_penalty != 1:
            used.append(controls.RepetitionPenalty(np.float32(self.repetition_penalty)))
        if self.no_repeat_ngram_size:
            used.append(controls.NoRepeatedNgrams(int(self.no_repeat_ngram_size)))
        if self.min_new_tokens:
            used.append(controls.MinimumLength(np.int32(self.min_new_tokens), ends))
        if self.logits_fn is not None:
            used.append(jax.tree_util.Partial(self.logits_fn))
        try:
            prefix = encoder.encode_answer(self.prefix)
        except InputError as error:
            raise InputError(f"prefix: {error}") from None
        if len(prefix) > self.max_new_tokens:
            raise InputError(
                f"the prefix has {len(prefix)} tokens; raise max_new_tokens above that"
            )
        if prefix:
            free = [-1] * (bucket(len(prefix), SHORTEST_BUCKET) - len(prefix))
            used.append(controls.ForcedTokens(jnp.array([prefix + free], jnp.int32)))
        return tuple(used)


def _is_real(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
