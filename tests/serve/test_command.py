import json
import re
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request

import pytest

from spec_jax.cli.main import main


@pytest.mark.slow
def test_it_warms_up_serves_t5_and_finishes_its_work_on_sigterm(t5x_models, tiny_spiece):
    flags = [f"--target={t5x_models / 'v1_1-legacy'}", f"--tokenizer={tiny_spiece}", "--port=0"]
    flags += ["--batch_size=1", "--num_beams=", "--max_prompt_tokens=64", "--max_new_tokens=4000"]
    command = [sys.executable, "-m", "spec_jax", "serve", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+", process.stderr.readline())[0]

            def send(route, **body):
                try:
                    return urllib.request.urlopen(
                        url + route, json.dumps(body).encode() if body else None
                    )
                except urllib.error.HTTPError as error:
                    return error

            assert send("/health").status == 503
            while send("/health").status == 503:
                time.sleep(0.1)
            refusal = send("/v1/chat/completions", messages=[{"role": "user", "content": "ferry"}])
            assert "use /v1/completions" in json.load(refusal)["error"]["message"]
            long = {"max_tokens": 4000, "min_new_tokens": 4000, "stream": True}
            streams = [send("/v1/completions", prompt="The ferry", **long) for _ in range(2)]
            process.send_signal(signal.SIGTERM)
            for stream in streams:  # The second was still waiting for a row.
                *_, last, done, _ = stream.read().decode().split("\n\n")
                assert (json.loads(last[6:])["choices"][0]["finish_reason"], done[6:]) == (
                    "length",
                    "[DONE]",
                )
            assert process.wait(60) == 0
            assert "ferry" not in process.stderr.read()
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--port=70000", "port must be"),
        ("--host=", "host is empty"),
        ("--num_beams=2,x", "none or numbers"),
        ("--num_beams=65", "num_beams must be"),
        ("--max_queue=0", "max_queue"),
    ],
)
def test_a_mistake_is_told_at_once(flag, message, capsys):
    assert main(["serve", "--target=nothing", flag]) == 2
    assert message in capsys.readouterr().err


def test_an_empty_key_is_not_taken_for_none(monkeypatch, capsys):
    monkeypatch.setenv("SPEC_JAX_API_KEY", "")
    assert main(["serve", "--target=nothing"]) == 2
    assert "SPEC_JAX_API_KEY is empty" in capsys.readouterr().err
