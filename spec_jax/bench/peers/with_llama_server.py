"""llama.cpp's server on loopback, for Llama models: plain, and with its own speculation.

The target is bfloat16 and the draft 8 bits, as ours are by default.
"""

import contextlib
import http.client
import json
import re
import socket
import subprocess
import time
from pathlib import Path
from typing import Any

import numpy as np

from spec_jax.bench.peers.peer import Job, Translate, UnavailableError
from spec_jax.checkpoints.checkpoint import Checkpoint
from spec_jax.checkpoints.formats import locate
from spec_jax.checkpoints.repository import Repository
from spec_jax.models.causal import CausalConfig

NAMES = {
    "token_embedder": "token_embd",
    "decoder_norm": "output_norm",
    "logits_dense": "output",
    "pre_attention_layer_norm": "attn_norm",
    "pre_mlp_layer_norm": "ffn_norm",
    **{name: f"attn_{name[0]}" for name in ("query", "key", "value")},
    "out": "attn_output",
    "wi_0": "ffn_gate",
    "wi_1": "ffn_up",
    "wo": "ffn_down",
}
STARTUP_SECONDS = 300


def contenders(job: Job, prefix: Path) -> dict[str, Translate]:
    target, draft = job.scratch / "target.gguf", job.scratch / "draft.gguf"
    _write_gguf(job.loader.target, target, "BF16")
    _write_gguf(locate(job.models[1])(), draft, "Q8_0")
    context = max(map(len, job.prompts)) + job.max_new_tokens + 64
    command = [prefix / "bin/llama-server", "--model", target, "--no-mmap", "--offline"]
    command += ["--threads", str(job.threads), "--ctx-size", str(context), "--parallel", "1"]
    command += ["--cache-ram", "0"]
    drafting = ["--spec-type", "draft-simple", "--model-draft", draft]
    return {
        "llama.cpp, bfloat16": _serve(job, command),
        "llama.cpp, bfloat16, with the draft": _serve(job, command + drafting),
    }


def _serve(job: Job, command: list[Any]) -> Translate:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    log = job.scratch / f"llama-{port}.log"
    with log.open("wb") as file:
        address = ["--host", "127.0.0.1", "--port", str(port)]
        server = subprocess.Popen([*command, *address], stdout=file, stderr=file)
    job.cleanup.callback(server.wait)
    job.cleanup.callback(server.kill)
    for _ in range(STARTUP_SECONDS):
        if server.poll() is not None:
            break
        with contextlib.suppress(OSError):
            _request(port, "/health")
            return lambda prompts: [_complete(port, job.max_new_tokens, ids) for ids in prompts]
        time.sleep(1)
    raise OSError(f"llama-server did not start: {log.read_text()[-300:]}")


def _complete(port: int, limit: int, prompt: list[int]) -> list[int]:
    greedy = {"temperature": 0, "top_k": 1, "cache_prompt": False, "return_tokens": True}
    answer = _request(port, "/completion", {"prompt": prompt, "n_predict": limit} | greedy)
    return list(answer["tokens"])


def _request(port: int, path: str, body: dict[str, Any] | None = None) -> Any:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST" if body else "GET", path, json.dumps(body) if body else None)
        if (response := connection.getresponse()).status != 200:
            raise OSError(f"llama-server answered {response.read()!r}")
        return json.load(response)


def _write_gguf(checkpoint: Checkpoint, path: Path, storage: str) -> None:
    import gguf

    config, shapes = checkpoint.config, checkpoint.config.parameter_shapes()
    plain = isinstance(config, CausalConfig) and config.rotary_theta and not config.rotary_scaling
    if not plain or any(name.split("/")[-2] not in NAMES for name in shapes):
        raise UnavailableError("only T5 and the plain Llama architecture are converted for it")
    assert isinstance(config, CausalConfig) and config.rotary_theta
    writer = gguf.GGUFWriter(path, "llama", use_temp_file=True)
    _add_vocabulary(writer, checkpoint)
    writer.add_context_length(config.context_length)
    writer.add_embedding_length(config.width)
    writer.add_feed_forward_length(config.mlp_width)
    writer.add_block_count(config.decoder_layers)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.cached_heads)
    writer.add_key_length(config.head_size)
    writer.add_value_length(config.head_size)
    writer.add_layer_norm_rms_eps(config.epsilon)
    writer.add_rope_freq_base(config.rotary_theta)
    for name in shapes:
        *_, owner, leaf = name.split("/")
        tensor = checkpoint.read(name).astype(np.float32)
        tensor = tensor.T if leaf == "kernel" else tensor
        if owner in ("query", "key"):  # llama.cpp rotates neighbours, and not halves.
            pairs = tensor.reshape(-1, 2, config.head_size // 2, config.width)
            tensor = pairs.swapaxes(1, 2).reshape(tensor.shape)
        kind = gguf.GGMLQuantizationType[storage if tensor.ndim == 2 else "F32"]
        layer = re.search(r"layers_(\d+)", name)
        stored = gguf.quantize(np.ascontiguousarray(tensor), kind)
        place = f"blk.{layer[1]}." if layer else ""
        writer.add_tensor(f"{place}{NAMES[owner]}.weight", stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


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
