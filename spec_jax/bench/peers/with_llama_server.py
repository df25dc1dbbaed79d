"""llama.cpp's server on loopback, for Llama models: plain, and with its own speculation.

The target is bfloat16 and the draft 8 bits, as ours are by default.
"""

import contextlib
import http.client
import json
import socket
import subprocess
import time
from pathlib import Path
from typing import Any

from spec_jax.bench.peers.gguf_files import write_gguf
from spec_jax.bench.peers.peer import Job, Translate

STARTUP_SECONDS = 300


def contenders(job: Job, prefix: Path) -> dict[str, Translate]:
    target, draft = job.scratch / "target.gguf", job.scratch / "draft.gguf"
    write_gguf(job.loader.target, target, "BF16")
    context = max(map(len, job.prompts)) + job.max_new_tokens + 64
    command = [prefix / "bin/llama-server", "--model", target, "--no-mmap", "--offline"]
    command += ["--threads", str(job.threads), "--ctx-size", str(context), "--parallel", "1"]
    command += ["--cache-ram", "0"]
    found = {"llama.cpp, bfloat16": _serve(job, command)}
    if job.draft_model:
        write_gguf(job.draft_model, draft, "Q8_0")
        command += ["--spec-type", "draft-simple", "--model-draft", draft]
        found["llama.cpp, bfloat16, with the draft"] = _serve(job, command)
    return found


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
