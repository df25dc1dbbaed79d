"""Times how long a user waits for t5-base with t5-small: for the server, and for first calls.

Each case is a new process with a cache of its own, which begins empty. The models are downloaded
beforehand. These are the only times here that include compilation, which is their subject.
"""

import argparse
import contextlib
import http.client
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from spec_jax.bench.machine import new_report
from spec_jax.durable import replace_text

ROOT = Path(__file__).parent.parent
TARGET, DRAFT = "google-t5/t5-base", "google-t5/t5-small"
TASK = "translate English to German: "
SENTENCE = "The ferry leaves the island at seven every morning, and it is often late. "
# The sentences in the prompt, the token limit and the temperature.
CALLS = [
    *[(1, 16, 0), (2, 32, 0), (5, 20, 0.7), (1, 600, 0), (9, 24, 0)],
    *[(3, 40, 1), (12, 16, 0.8), (1, 8, 0.5), (20, 16, 0), (6, 32, 0)],
]
TEN_CALLS = f"""
import time, spec_jax
decoder = spec_jax.load({TARGET!r}, {DRAFT!r})
began = time.perf_counter()
for count, limit, temperature in {CALLS}:
    prompt = {TASK!r} + {SENTENCE!r} * count
    decoder.generate(prompt, max_new_tokens=limit, temperature=temperature, seed=1)
print(time.perf_counter() - began)
"""


def first_answer(checkout: Path, cache: str) -> float:
    """The seconds from launching the server to its first answer."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = f"--target={TARGET}", f"--draft={DRAFT}", f"--port={port}", "--quiet"
    command, began = [sys.executable, "-m", "spec_jax", "serve", *flags], time.perf_counter()
    with subprocess.Popen(command, cwd=checkout, env=environment(checkout, cache)) as server:
        try:
            body = json.dumps({"prompt": TASK + SENTENCE})
            while ask(port, "/v1/completions", body)[0] != 200:
                if server.poll() is not None:
                    sys.exit("The server ended.")
                time.sleep(0.1)
            seconds = time.perf_counter() - began
            # A restart is timed as it usually happens, after the server has compiled everything.
            while "programs_pending" in (text := ask(port, "/metrics")[1]):
                if "\nspec_jax_programs_pending 0.0" in text:
                    break
                time.sleep(0.5)
            return seconds
        finally:
            server.terminate()


def ask(port: int, route: str, body: str | None = None) -> tuple[int, str]:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        try:
            connection.request("POST" if body else "GET", route, body)
            response = connection.getresponse()
            return response.status, response.read().decode()
        except ConnectionError:
            return 0, ""


def ten_calls(checkout: Path, cache: str) -> float:
    """The seconds that they take after `load`."""
    command, variables = [sys.executable, "-c", TEN_CALLS], environment(checkout, cache)
    return float(subprocess.check_output(command, cwd=checkout, env=variables))


def environment(checkout: Path, cache: str) -> dict[str, str]:
    return os.environ | {"PYTHONPATH": str(checkout), "SPEC_JAX_CACHE": cache}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--checkout", type=Path, help="Another version, to time beside this one.")
    given = parser.parse_args()
    checkouts = {"seconds": ROOT} | ({"the other's": given.checkout} if given.checkout else {})
    download = f"from spec_jax.loading.loader import prepare; prepare({TARGET!r}, {DRAFT!r})"
    subprocess.run([sys.executable, "-c", download], check=True)
    cases = {
        "the server, from launch to its first answer, with an empty cache": (first_answer, "a"),
        "the same, started again": (first_answer, "a"),
        "ten short calls after `load`, with an empty cache": (ten_calls, "b"),
        "the same, in a second process": (ten_calls, "b"),
    }
    with tempfile.TemporaryDirectory() as folder:
        rows = [
            {"wait": name}
            | {
                column: f"{measure(checkout.resolve(), f'{folder}/{cache}{number}'):.1f}"
                for number, (column, checkout) in enumerate(checkouts.items())
            }
            for name, (measure, cache) in cases.items()
        ]
    replace_text(given.output, json.dumps(new_report() | {"found": rows}, indent=2))


if __name__ == "__main__":
    main()
