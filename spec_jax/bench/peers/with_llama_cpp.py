"""llama.cpp's library for T5, with float32 weights and a small driver of our own."""

import subprocess
from pathlib import Path

from spec_jax.bench.peers import with_llama_server
from spec_jax.bench.peers.gguf_files import write_gguf
from spec_jax.bench.peers.peer import Job, Translate, UnavailableError


def contenders(job: Job) -> dict[str, Translate]:
    if job.num_beams > 1:
        raise UnavailableError("it is not run with beams")
    prefix = job.llama_cpp
    if prefix is None or not (prefix / "include/llama.h").exists():
        raise UnavailableError("give --llama_cpp, a folder with include/llama.h and lib/")
    if not job.has_encoder:
        return with_llama_server.contenders(job, prefix)
    model, driver = job.scratch / "model.gguf", job.scratch / "llama_driver"
    write_gguf(job.loader.target, model, "F32")
    source, libraries = Path(__file__).with_name("llama_driver.cc"), prefix.resolve() / "lib"
    folders = [f"-I{prefix}/include", f"-L{libraries}", f"-Wl,-rpath,{libraries}"]
    subprocess.run(["c++", "-O2", source, "-o", driver, *folders, "-lllama", "-lggml"], check=True)
    end, longest = job.loader.target.end_tokens[0], max(map(len, job.prompts))
    ask = job.start_process(
        "llama_cpp", [driver, model, job.threads, job.max_new_tokens, end, longest]
    )

    def translate(prompts: list[list[int]]) -> list[list[int]]:
        return [list(map(int, ask(" ".join(map(str, ids))).split())) for ids in prompts]

    return {"llama.cpp, float32": translate}
