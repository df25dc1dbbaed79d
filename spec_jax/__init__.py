"""Lossless speculative decoding in JAX.

Names are imported on first use, so that the command line can answer before JAX has loaded.
"""

import importlib
from typing import TYPE_CHECKING, Any

from spec_jax.errors import DecodingError, InputError

if TYPE_CHECKING:
    from spec_jax.core.beam_rules import T5xRules, TransformersRules
    from spec_jax.core.beams import BeamOutput, BeamParts, beam_search
    from spec_jax.core.drafting import Drafted, draft_scan
    from spec_jax.core.loop import (
        NoDraft,
        Output,
        Parts,
        Source,
        State,
        Status,
        decode,
        verify_step,
    )
    from spec_jax.core.protocols import (
        Block,
        Drafter,
        Guess,
        Guesser,
        LogitsProcessor,
        Model,
        Outcome,
        Prefill,
        Proposal,
        Round,
        Scores,
        Settings,
        Tokens,
        Verdict,
        Verifier,
    )
    from spec_jax.core.sampling import Noise, Role, Sampler
    from spec_jax.core.verifiers import BlockVerifier, CoupledVerifier, TokenVerifier
    from spec_jax.drafters.chain import Chain
    from spec_jax.drafters.model import ModelGuesser
    from spec_jax.loading.loader import load
    from spec_jax.models.linen import LinenModel
    from spec_jax.runtime.options import RowOptions
    from spec_jax.runtime.requests import Request, Update
    from spec_jax.runtime.session import Session
    from spec_jax.speech.transcript import Segment, Transcript
    from spec_jax.text.decoder import Decoder
    from spec_jax.text.result import Result, Stats
    from spec_jax.text.stream import Stream

__version__ = "0.1.0"
__all__ = [
    "BeamOutput",
    "BeamParts",
    "Block",
    "BlockVerifier",
    "Chain",
    "CoupledVerifier",
    "Decoder",
    "DecodingError",
    "Drafted",
    "Drafter",
    "Guess",
    "Guesser",
    "InputError",
    "LinenModel",
    "LogitsProcessor",
    "Model",
    "ModelGuesser",
    "NoDraft",
    "Noise",
    "Outcome",
    "Output",
    "Parts",
    "Prefill",
    "Proposal",
    "Request",
    "Result",
    "Role",
    "Round",
    "RowOptions",
    "Sampler",
    "Scores",
    "Segment",
    "Session",
    "Settings",
    "Source",
    "State",
    "Stats",
    "Status",
    "Stream",
    "T5xRules",
    "TokenVerifier",
    "Tokens",
    "Transcript",
    "TransformersRules",
    "Update",
    "Verdict",
    "Verifier",
    "beam_search",
    "decode",
    "draft_scan",
    "load",
    "verify_step",
]
_NAMES_BY_MODULE = {
    "core.beam_rules": "T5xRules TransformersRules",
    "core.beams": "BeamOutput BeamParts beam_search",
    "core.drafting": "Drafted draft_scan",
    "core.loop": "NoDraft Output Parts Source State Status decode verify_step",
    "core.protocols": "Block Drafter Guess Guesser LogitsProcessor Model Outcome Prefill Proposal "
    "Round Scores Settings Tokens Verdict Verifier",
    "core.sampling": "Noise Role Sampler",
    "core.verifiers": "BlockVerifier CoupledVerifier TokenVerifier",
    "drafters.chain": "Chain",
    "drafters.model": "ModelGuesser",
    "loading.loader": "load",
    "models.linen": "LinenModel",
    "runtime.options": "RowOptions",
    "runtime.requests": "Request Update",
    "runtime.session": "Session",
    "speech.transcript": "Segment Transcript",
    "text.decoder": "Decoder",
    "text.result": "Result Stats",
    "text.stream": "Stream",
}


def __getattr__(name: str) -> Any:
    for module, names in _NAMES_BY_MODULE.items():
        if name in names.split():
            return getattr(importlib.import_module(f"spec_jax.{module}"), name)
    raise AttributeError(f"module 'spec_jax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
