"""Another version of spec_jax at its default settings, in a process of its own."""

import functools
import json
import os
import subprocess
import sys

from spec_jax.bench.peers.peer import Job, TranslateAll, UnavailableError

# It uses only what the first release offered.
WORKER = """
import json, sys, spec_jax

drafted = spec_jax.load(*sys.argv[1:])
decoders = {True: drafted, False: drafted.without_draft()}
for line in sys.stdin:
    drafting, prompts, limit = json.loads(line)
    results = decoders[drafting].generate(prompts, max_new_tokens=limit)
    print(json.dumps([result.tokens for result in results]), flush=True)
"""


def list_contenders(job: Job) -> dict[str, TranslateAll]:
    if job.checkout is None or not (job.checkout / "spec_jax" / "__init__.py").is_file():
        raise UnavailableError("give the folder of another version's sources as --checkout")
    # -P keeps the current folder, which may hold this version, off the path.
    command = [sys.executable, "-P", "-c", WORKER, job.prepared.target.name, job.draft]
    worker = subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"PYTHONPATH": str(job.checkout)},
    )
    job.cleanup.enter_context(worker)

    def translate(drafting: bool, prompts: list[list[int]]) -> list[list[int]]:
        assert worker.stdin and worker.stdout
        print(json.dumps([drafting, prompts, job.max_new_tokens]), file=worker.stdin, flush=True)
        if not (answer := worker.stdout.readline()):
            raise ChildProcessError(f"spec_jax in {job.checkout} failed, as it says above")
        return list(json.loads(answer))

    name = f"spec_jax in {job.checkout.resolve().name}"
    found: dict[str, TranslateAll] = {name: functools.partial(translate, True)}
    if not job.file_batch_sizes:
        found[f"{name}, plain"] = functools.partial(translate, False)
    return found
