import pytest

from spec_jax import Result, Stats
from spec_jax.bench.verdict import experiment_verdict, jobs_verdict
from spec_jax.bench.whole_jobs import time_jobs


def row(speed, **changes):
    usual = {"draft": "a", "gamma": "auto", "tree": None, "verifier": "coupled", "identical": 4}
    ratio = dict.fromkeys(("overall", "least", "most"), speed)
    return usual | {"temperature": 0.0, "end_to_end_speedup": ratio} | changes


def verdict(*rows, trees=()):
    experiment = {"batch_size": 1, "trees": trees}
    report = {"speculative": rows, "prompts": 4, "experiment": experiment, "loading": {}}
    return [line[10:] for line in experiment_verdict(report).splitlines() if line]


def test_the_fastest_lossless_row_of_each_temperature_is_recommended():
    assert verdict(
        row(1.5),
        row(2, draft="my draft", gamma=3, tree=8),
        row(3, verifier="lossy 0.5"),
        row(1.2, temperature=1.0, verifier="block", identical=None),
        trees=[None, 8],
    ) == [
        "2.00× end to end, at batch size 1, temperature 0",
        "identical to plain decoding on 4 of 4 prompts",
        "'--draft=my draft' --gamma=3 --tree=8",
        "1.20× end to end, at batch size 1, temperature 1",
        "other samples of the same distribution",
        "--draft=a --gamma=auto --verifier=block",
    ]


@pytest.mark.parametrize(
    "only, line, expected",
    [
        (row(0.9), 2, "no draft, since none was faster than plain decoding"),
        (row(2, identical=3), 1, "DIFFERENT from plain decoding on 1 of 4 prompts"),
        (row(2, verifier="lossy 0.5", identical=None), 1, "LOSSY, so not the target's own"),
        (row(2, verifier="lossy 0.5"), 2, "--draft=a --gamma=auto --lenience=0.5"),
        (row(2, tree=31), 2, "--draft=a --gamma=auto"),
    ],
)
def test_a_loss_is_not_hidden(only, line, expected):
    assert verdict(only)[line] == expected


def test_a_job_is_compared_with_the_fastest_that_has_no_draft():
    seconds = {
        ("batch 1", "no draft"): 8, ("batch 1", "draft"): 4,
        ("batch 8", "no draft"): 2, ("batch 8", "draft"): 2.5,
        ("no draft", "whole"): 1, ("no draft", "streamed"): 9, ("draft", "streamed"): 3,
        ("2 client(s)", "generate"): 1, ("2 client(s)", "server, no draft"): 6,
        ("2 client(s)", "server"): 4,
    }  # fmt: skip
    counts = {"tokens": 10, "prompts": 2, "as_plain": 2}
    rows = [counts | {"setting": s, "job": j, "seconds": [t]} for (s, j), t in seconds.items()]
    lines = jobs_verdict({"jobs": rows}, "a", comparable=True, lossy=False).splitlines()
    assert [line[10:] for line in lines[::2]] == [
        "0.80× for a file",
        "--batch_size=8 and no draft, since none was faster than plain decoding",
        "3.00× for a stream",
        "--draft=a",
        "1.50× for 2 client(s)",
        "--draft=a",
    ]


def test_a_stream_with_a_draft_is_compared_with_plain_decoding_and_not_with_itself():
    def job(token):
        return lambda: [(0, Result("", [token], "stop", Stats(1, 1), [], [], None))]

    jobs = {
        name: {"whole": job(n), "streamed": job(n)} for n, name in enumerate(["no draft", "draft"])
    }
    assert "DIFFERENT" in jobs_verdict(time_jobs(jobs, 1), "a", comparable=True, lossy=False)
