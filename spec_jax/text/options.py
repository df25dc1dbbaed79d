"""The options of a call to `generate`, checked."""

import dataclasses
import numbers
import secrets
from typing import Any

import jax
import numpy as np

from spec_jax.core.protocols import Settings
from spec_jax.core.sampling import Sampler
from spec_jax.errors import InputError
from spec_jax.limits import MAX_NEW_TOKENS, MAX_SEED, check_whole_number

SMALLEST, LARGEST = 1e-30, 1e30  # Well inside float32, where these are traced.


@dataclasses.dataclass(frozen=True)
class Options:
    max_new_tokens: int = 256
    temperature: float = 0.0  # 0 is greedy.
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None  # None: a new one for each call.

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

    def settings(self, end_tokens: tuple[int, ...]) -> Settings:
        """In fixed types, so that 1 and 1.0 share a compilation."""
        sampler = Sampler(
            np.float32(max(self.temperature, SMALLEST) if self.temperature else 0),
            np.int32(self.top_k or 0),
            np.float32(max(self.top_p or 1, SMALLEST)),
        )
        words = np.array(divmod(int(self.seed or 0), 2**32), np.uint32)
        key = jax.random.wrap_key_data(jax.device_put(words), impl="threefry2x32")
        return Settings(np.int32(self.max_new_tokens), np.array(end_tokens, np.int32), sampler, key)


def _is_real(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
