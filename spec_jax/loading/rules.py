"""What the name of a verifier stands for."""

import logging
import numbers

from spec_jax.core.protocols import Verifier
from spec_jax.core.verifiers import BlockVerifier, CoupledVerifier, LossyVerifier, TokenVerifier
from spec_jax.errors import InputError

log = logging.getLogger(__name__)

VERIFIERS: dict[str, Verifier] = {
    "token": TokenVerifier(),
    "block": BlockVerifier(),
    "coupled": CoupledVerifier(),
}


def choose_verifier(name: str, lenience: float | None = None, for_tree: bool = False) -> Verifier:
    if not isinstance(name, str) or name not in ("auto", *VERIFIERS):
        raise InputError(f"unknown verifier {name!r}; use one of auto, {', '.join(VERIFIERS)}")
    if for_tree and (name not in ("auto", "coupled") or lenience is not None):
        raise InputError('a tree needs verifier="coupled"; the other rules are for chains')
    if lenience is None:
        return VERIFIERS["coupled" if name == "auto" else name]
    if not isinstance(lenience, numbers.Real) or not 1e-30 <= lenience < 1:
        raise InputError(f"the lossy lenience must be above 0 and below 1, not {lenience!r}")
    if name not in ("auto", "token"):
        raise InputError(f"the lossy lenience loosens the token rule, and cannot go with {name!r}")
    log.warning("lenience=%g is lossy: the output is no longer the target's own.", lenience)
    return LossyVerifier(float(lenience))


def name_verifier(verifier: Verifier) -> str:
    if isinstance(verifier, LossyVerifier):
        return f"lossy {verifier.lenience:g}"
    return next(name for name, rule in VERIFIERS.items() if rule == verifier)
