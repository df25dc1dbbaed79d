"""A T5 or Llama checkpoint as a GGUF file, for llama.cpp."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from spec_jax.bench.peers.peer import UnavailableError
from spec_jax.checkpoints.checkpoint import Checkpoint
from spec_jax.checkpoints.repository import Repository
from spec_jax.models.causal import CausalConfig
from spec_jax.models.t5 import T5Config

# GGUF's name for each module that owns a parameter.
NAMES = {
    "token_embedder": "token_embd",
    "logits_dense": "output",
    "relpos_bias": "attn_rel_b",
    **dict.fromkeys(("encoder_norm", "decoder_norm"), "output_norm"),
    **dict.fromkeys(("pre_attention_layer_norm", "pre_self_attention_layer_norm"), "attn_norm"),
    "pre_cross_attention_layer_norm": "cross_attn_norm",
    "pre_mlp_layer_norm": "ffn_norm",
    **{name: f"attn_{name[0]}" for name in ("query", "key", "value")},
    "out": "attn_output",
    "wi_0": "ffn_gate",
    **dict.fromkeys(("wi", "wi_1"), "ffn_up"),
    "wo": "ffn_down",
}


def write_gguf(checkpoint: Checkpoint, path: Path, storage: str) -> None:
    """Writes `checkpoint` to `path`. `storage` is GGUF's name for the matrices' type, as in F32."""
    import gguf

    config = checkpoint.config
    writer = gguf.GGUFWriter(path, "t5" if config.has_encoder else "llama", use_temp_file=True)
    _add_architecture(writer, checkpoint)
    for name in config.parameter_shapes():
        *_, owner, leaf = name.split("/")
        tensor = checkpoint.read(name).astype(np.float32)
        tensor = tensor if leaf == "embedding" else tensor.T
        if owner in ("query", "key") and not config.has_encoder:
            # llama.cpp rotates neighbours, and not halves.
            pairs = tensor.reshape(-1, 2, config.head_size // 2, config.width)
            tensor = pairs.swapaxes(1, 2).reshape(tensor.shape)
        kind = gguf.GGMLQuantizationType[storage if tensor.ndim == 2 else "F32"]
        stored = gguf.quantize(np.ascontiguousarray(tensor), kind)
        writer.add_tensor(_tensor_name(name, config.has_encoder), stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _tensor_name(name: str, is_t5: bool) -> str:
    """As in dec.blk.3.cross_attn_q.weight for T5, or blk.3.attn_q.weight for Llama."""
    owner = name.split("/")[-2]
    own = "attn_o" if is_t5 and owner == "out" else NAMES[owner]
    if "/encoder_decoder_attention/" in name:
        own = f"cross_{own}"
    if layer := re.search(r"layers_(\d+)", name):
        own = f"blk.{layer[1]}.{own}"
    elif owner == "relpos_bias":
        own = f"blk.0.{own}"
    if is_t5 and owner not in ("token_embedder", "logits_dense"):
        own = f"{'enc' if name.startswith('encoder') else 'dec'}.{own}"
    return f"{own}.weight"


def _add_architecture(writer: Any, checkpoint: Checkpoint) -> None:
    config = checkpoint.config
    owners = {name.split("/")[-2] for name in config.parameter_shapes()}
    if isinstance(config, T5Config):
        writer.add_tokenizer_model("none")
        writer.add_vocab_size(config.vocab_size)
        writer.add_context_length(512)
        writer.add_block_count(config.encoder_layers)
        writer.add_decoder_block_count(config.decoder_layers)
        writer.add_relative_attn_buckets_count(config.buckets)
        writer.add_decoder_start_token_id(config.start_token)
    elif (
        isinstance(config, CausalConfig)
        and owners <= NAMES.keys()
        and config.rotary_theta
        and not config.rotary_scaling
    ):
        _add_vocabulary(writer, checkpoint)
        writer.add_context_length(config.context_length)
        writer.add_block_count(config.decoder_layers)
        writer.add_head_count_kv(config.cached_heads)
        writer.add_rope_freq_base(config.rotary_theta)
    else:
        raise UnavailableError("only T5 and the plain Llama architecture are converted for it")
    writer.add_embedding_length(config.width)
    writer.add_feed_forward_length(config.mlp_width)
    writer.add_head_count(config.heads)
    writer.add_key_length(config.head_size)
    writer.add_value_length(config.head_size)
    writer.add_layer_norm_rms_eps(config.epsilon)


def _add_vocabulary(writer: Any, checkpoint: Checkpoint) -> None:
    """Prompts and answers travel as ids, but the server will not start without one."""
    description = Repository(checkpoint.name).read_json("tokenizer.json") or {}
    model = description.get("model", {})
    if len(model.get("vocab", ())) != checkpoint.config.vocab_size or not model.get("merges"):
        raise UnavailableError("only an unpadded byte-pair vocabulary is converted for it")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("default")
    writer.add_token_list(sorted(model["vocab"], key=model["vocab"].get))
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in model["merges"]])
    writer.add_eos_token_id(checkpoint.end_tokens[0])
    writer.add_add_bos_token(False)
