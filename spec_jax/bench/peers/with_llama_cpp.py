"""llama.cpp's library for T5, with float32 weights and a small driver of our own."""

import re
import subprocess
from pathlib import Path

import numpy as np

from spec_jax.bench.peers import with_llama_server
from spec_jax.bench.peers.peer import Job, Translate, UnavailableError
from spec_jax.checkpoints.checkpoint import Checkpoint
from spec_jax.models.t5 import T5Config

# From T5X's names to GGUF's, applied in order.
RENAMES = [
    (r"^token_embedder/", "token_embd/"),
    (r"^decoder/logits_dense/", "output/"),
    (r"^(enc|dec)oder/", r"\1."),
    (r"(en|de)coder_norm/", "output_norm/"),
    (r"relpos_bias/", "blk.0.attn_rel_b/"),
    (r"layers_(\d+)/", r"blk.\1."),
    (r"pre_cross_attention_layer_norm", "cross_attn_norm"),
    (r"pre_(self_)?attention_layer_norm", "attn_norm"),
    (r"pre_mlp_layer_norm", "ffn_norm"),
    (r"encoder_decoder_attention/(\w)\w*", r"cross_attn_\1"),
    (r"(self_)?attention/(\w)\w*", r"attn_\2"),
    (r"mlp/wi_0", "ffn_gate"),
    (r"mlp/wi(_1)?", "ffn_up"),
    (r"mlp/wo", "ffn_down"),
    (r"/\w+$", ".weight"),
]


def contenders(job: Job) -> dict[str, Translate]:
    if job.num_beams > 1:
        raise UnavailableError("it is not run with beams")
    prefix = job.llama_cpp
    if prefix is None or not (prefix / "include/llama.h").exists():
        raise UnavailableError("give --llama_cpp, a folder with include/llama.h and lib/")
    if not job.has_encoder:
        return with_llama_server.contenders(job, prefix)
    model, driver = job.scratch / "model.gguf", job.scratch / "llama_driver"
    _write_gguf(job.loader.target, model)
    source, libraries = Path(__file__).with_name("llama_driver.cc"), prefix.resolve() / "lib"
    flags = [
        f"-I{prefix}/include",
        f"-L{libraries}",
        f"-Wl,-rpath,{libraries}",
        "-lllama",
        "-lggml",
    ]
    subprocess.run(["c++", "-O2", str(source), "-o", str(driver), *flags], check=True)
    end, longest = job.loader.target.end_tokens[0], max(map(len, job.prompts))
    ask = job.start_process(
        "llama_cpp", [driver, model, job.threads, job.max_new_tokens, end, longest]
    )

    def translate(prompts: list[list[int]]) -> list[list[int]]:
        return [list(map(int, ask(" ".join(map(str, ids))).split())) for ids in prompts]

    return {"llama.cpp, float32": translate}


def _write_gguf(checkpoint: Checkpoint, path: Path) -> None:
    import gguf

    config, writer = checkpoint.config, gguf.GGUFWriter(path, "t5", use_temp_file=True)
    assert isinstance(config, T5Config)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(512)
    writer.add_embedding_length(config.width)
    writer.add_feed_forward_length(config.mlp_width)
    writer.add_block_count(config.encoder_layers)
    writer.add_decoder_block_count(config.decoder_layers)
    writer.add_head_count(config.heads)
    writer.add_key_length(config.head_size)
    writer.add_value_length(config.head_size)
    writer.add_layer_norm_rms_eps(config.epsilon)
    writer.add_relative_attn_buckets_count(config.buckets)
    writer.add_decoder_start_token_id(config.start_token)
    for name in config.parameter_shapes():
        tensor = checkpoint.read(name)
        tensor = tensor if name == "token_embedder/embedding" else tensor.T
        for pattern, replacement in RENAMES:
            name = re.sub(pattern, replacement, name)
        writer.add_tensor(name, np.ascontiguousarray(tensor, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
