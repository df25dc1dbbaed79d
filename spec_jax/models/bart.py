"""BART, mBART, Marian, M2M100 and NLLB, and their checkpoints from transformers."""

import dataclasses
import functools
from typing import Any

import numpy as np

from spec_jax.models import pretrained, seq2seq
from spec_jax.models.pretrained import OUTPUT, CheckpointLayout, Family, Tensors, TensorSource


@dataclasses.dataclass(frozen=True)
class BartConfig(seq2seq.Seq2SeqConfig):
    encoder_embedding: bool = False  # The encoder has a table of its own, as an adapter may train.

    kind = "bart"


COMMON = seq2seq.size_defaults(1024, 12, 16) | {
    "vocab_size": 50265,
    "max_position_embeddings": 1024,
    "activation_function": "gelu",
    "scale_embedding": False,
    "tie_word_embeddings": True,
    "bos_token_id": 0,
    "pad_token_id": 1,
    "eos_token_id": 2,
}
DEFAULTS = {
    "bart": COMMON | {"decoder_start_token_id": 2, "forced_eos_token_id": 2},
    "mbart": COMMON | {"forced_eos_token_id": 2},
    "marian": COMMON
    | {"vocab_size": 58101, "decoder_start_token_id": 58100, "pad_token_id": 58100}
    | {"bos_token_id": None, "eos_token_id": 0, "forced_eos_token_id": 0},
    "m2m_100": COMMON
    | {"vocab_size": 128112, "decoder_start_token_id": 2}
    | {"activation_function": "relu", "scale_embedding": True},
}
# How their networks differ. NLLB's `model_type` is m2m_100.
NETWORKS: dict[str, dict[str, Any]] = {
    "bart": {
        "norm_first": False,
        "embedding_norm": True,
        "position_offset": 2,
        "logits_bias": True,
    },
    "mbart": {"embedding_norm": True, "position_offset": 2, "logits_bias": True},
    "marian": {"norm_first": False, "logits_bias": True},
    "m2m_100": {},
}
EMBEDDINGS = ("shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
LOGITS_BIAS = "final_logits_bias"


def sinusoids(config: BartConfig, steps: int, dtype: type) -> np.ndarray:
    """All the sines, then all the cosines, at frequencies that fall to 1/10,000 in `steps` steps.

    `dtype` is what transformers computes them in.
    """
    rates = np.exp(np.arange(config.width // 2).astype(dtype) * float(-np.log(10_000) / steps))
    angles: np.ndarray = (
        np.arange(config.context_length + config.position_offset).astype(dtype)[:, None] * rates
    )
    return np.concatenate([np.sin(angles), np.cos(angles)], 1).astype(np.float32)


def layout(settings: dict[str, Any], tensors: Tensors) -> CheckpointLayout:
    kind, positions = settings["model_type"], settings["max_position_embeddings"]
    pretrained.require(settings, {"share_encoder_decoder_embeddings": True})
    root = "" if "decoder.layers.0.fc1.weight" in tensors else "model."
    copies, claims_tied = [root + name for name in EMBEDDINGS], settings["tie_word_embeddings"]
    embeddings = pretrained.find_embeddings(tensors, claims_tied, copies[0], copies[1:])
    network, pad = NETWORKS[kind], settings["pad_token_id"]
    if kind == "m2m_100":
        network = {"position_offset": pad + 1, "unplaced_token": pad}
    config = BartConfig(
        **seq2seq.shared_fields(settings),
        **network,
        encoder_length=positions,
        context_length=positions,
        scale_embedding=settings["scale_embedding"],
        tied=embeddings.tied,
        encoder_embedding=embeddings.encoder_differs,
    )
    sources = pretrained.tensor_sources(config, embeddings, root, seq2seq.RENAMES)
    implied: Tensors = {}
    if config.logits_bias:
        sources["decoder/logits_bias/bias"] = TensorSource(LOGITS_BIAS)
        implied[LOGITS_BIAS] = lambda: np.zeros((1, config.vocab_size), np.float32)
    tables = [f"{root}{stack}.embed_positions.weight" for stack in ("encoder", "decoder")]
    half = config.width // 2
    if spacing := {"marian": (half, np.float64), "m2m_100": (half - 1, np.float32)}.get(kind):
        implied |= dict.fromkeys(tables, functools.partial(sinusoids, config, *spacing))
    # Older versions of transformers saved M2M100's sinusoids, and some markers.
    unused = {*copies, OUTPUT, *(f"{table}s" for table in tables)}
    unused |= {name for name in tensors if name.endswith((".version", "._float_tensor"))}
    return CheckpointLayout(config, sources, unused, implied=implied)


FAMILY = Family(
    BartConfig,
    DEFAULTS,
    layout,
    tuple(f"model.{name}" for name in EMBEDDINGS),
    aliases=seq2seq.ALIASES,
    adapter_prefix="model.",
)
