"""Beams and several samples through `generate`, on real architectures."""

import json

import numpy as np
import pytest

import spec_jax
from spec_jax import InputError, Parts, Request, RowOptions, Session
from spec_jax.cli.main import main
from spec_jax.drafters.guess_source import GuessSource
from spec_jax.hardware.choice import choose_placement
from spec_jax.models.assembly import assemble
from spec_jax.runtime.engine import Engine
from tests import tiny as tiny_models
from tests.conftest import PROMPTS, T5_SMALL
from tests.naive_beams import t5x_search, table_log_probs, transformers_search
from tests.runtime.test_session import END, TARGET, engine

CHOICES = [
    {},
    {
        "length_penalty": 2.0,
        "early_stopping": True,
        "min_new_tokens": 12,
        "no_repeat_ngram_size": 2,
    },
    {"length_penalty": -0.5, "early_stopping": "never", "repetition_penalty": 1.3},
]


@pytest.mark.parametrize("name", [T5_SMALL, "distilbert/distilgpt2"])
def test_tokens_and_scores_are_transformers(name):
    import torch
    import transformers

    decoder, is_t5 = spec_jax.load(name, name, tree=8), name == T5_SMALL
    kind = transformers.AutoModelForSeq2SeqLM if is_t5 else transformers.AutoModelForCausalLM
    model, (end,) = kind.from_pretrained(name), decoder.end_tokens
    shared = {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 20}
    for prompt, options in zip(PROMPTS, CHOICES if is_t5 else CHOICES[1:2], strict=False):
        result, ids = decoder.generate(prompt, **shared, **options), decoder.encode(prompt)
        expected = model.generate(
            torch.tensor([ids]),
            return_dict_in_generate=True,
            output_scores=True,
            **shared,
            **options,
        )
        rows = expected.sequences[:, 1 if is_t5 else len(ids) :].tolist()
        rows = [row[: row.index(end) + 1] if end in row else row for row in rows]
        assert [each.tokens for each in result.sequences] == rows
        scores = [each.score for each in result.sequences]
        np.testing.assert_allclose(scores, expected.sequences_scores, atol=1e-3)
        assert (result.tokens, result.score) == (rows[0], scores[0])
        assert result.stats.drafted


def searches(session, requests):
    handles, last = [session.submit(request) for request in requests], {}
    while len(session):
        last |= {update.handle: update for update in session.step(rounds=2)}
    return [last[handle] for handle in handles]


@pytest.mark.parametrize(
    "config, kernel, source",
    [
        (tiny_models.T5, True, "model"),
        (tiny_models.CAUSAL, False, "model"),
        (tiny_models.T5, False, "head"),
    ],
    ids=["t5-kernel", "causal-xla", "t5-xla-head"],
)
@pytest.mark.slow
def test_a_forest_and_a_refilled_batch_change_nothing(config, kernel, source, monkeypatch):
    monkeypatch.setattr("spec_jax.drafters.forest.DEPTH_PENALTY", 0)  # Trusts the draft.
    placement = choose_placement("float32", kernel=kernel)
    tensors = tiny_models.random_tensors(config, 0)
    params = {name: placement.place(name, np.asarray(each)) for name, each in tensors.items()}
    target = assemble(config, placement.backend, params)
    guesses = (
        GuessSource(target)
        if source == "model"
        else GuessSource(head=tiny_models.random_head(target, (1,)))
    )
    requests = [
        Request([1, 2, 3, n % 4][: 1 + n % 4], RowOptions(6 + 3 * n, num_beams=2)) for n in range(4)
    ]
    drafting = Engine(Parts(target, guesses.drafter(target, 3, 24)), None, 4, 16)
    fast = searches(Session(drafting, [-1], 2), requests)
    plain = searches(Session(Engine(Parts(target), None, 4, 16), [-1], 1), requests)
    for ours, expected in zip(fast, plain, strict=True):
        pairs = zip(ours.beams.hypotheses, expected.beams.hypotheses, strict=True)
        for found, wanted in pairs:
            assert found.tokens == wanted.tokens
            assert found.score == (
                wanted.score if kernel else pytest.approx(wanted.score, abs=1e-4)
            )
        if source == "model":  # It is the target, so it misses only if its cache is wrong.
            assert ours.rounds == -(-expected.rounds // 4)
    assert sum(each.rounds for each in fast) < sum(each.rounds for each in plain)


@pytest.mark.slow
def test_rows_keep_their_own_rules_and_other_kinds_wait():
    options = [
        RowOptions(9, num_beams=3, length_penalty=2, early_stopping="never"),
        RowOptions(7, num_beams=3, early_stopping=True),
        RowOptions(9, num_beams=3, beam_rules="t5x"),
        RowOptions(5),
    ]
    requests = [Request([3], each, prefix=[2] * (n == 1)) for n, each in enumerate(options)]
    *found, greedy = searches(Session(engine(), [END], 2), requests)
    log_probs = table_log_probs(TARGET, 3)
    expected = [
        transformers_search(log_probs, 3, 9, [END], 2, "never"),
        transformers_search(log_probs, 3, 7, [END], early=True, prefix=[2]),
        t5x_search(log_probs, 3, 9, [END]),
    ]
    for update, (results, _) in zip(found, expected, strict=True):
        pairs = [
            (pytest.approx(each.score, abs=1e-5), each.tokens) for each in update.beams.hypotheses
        ]
        assert pairs == results
    assert greedy.beams is None


def test_t5xs_search_with_one_beam():
    request = Request([3], RowOptions(9, beam_rules="t5x"))
    (update,) = searches(Session(engine(), [END], 1), [request])
    ((score, tokens),), _ = t5x_search(table_log_probs(TARGET, 3), 1, 9, [END])
    (found,) = update.beams.hypotheses
    assert (found.score, found.tokens) == (pytest.approx(score, abs=1e-5), tokens)


@pytest.mark.slow
def test_several_samples_are_distinct_and_each_repeats_from_its_seed(tiny):
    options = {"temperature": 2.0, "max_new_tokens": 12}
    results = tiny.generate(["one", "two"], num_return_sequences=3, seed=5, **options)
    samples = [each for result in results for each in result.sequences]
    assert len({tuple(each.tokens) for each in samples}) == 6
    assert results[1].tokens == tiny.generate(["one", "two"], seed=5, **options)[1].tokens
    assert (
        tiny.generate(["one", "two"], seed=samples[5].seed, **options)[1].tokens
        == samples[5].tokens
    )


@pytest.mark.parametrize(
    "options, message",
    [
        ({"num_beams": 65}, "from 1 to 64"),
        ({"num_beams": 2, "temperature": 1}, "does not sample"),
        ({"num_beams": 2, "stop": "."}, "either stop or beams"),
        ({"num_beams": 2, "num_return_sequences": 3}, "at least as many beams"),
        ({"num_return_sequences": 2}, "or sampling"),
        ({"num_beams": 2, "early_stopping": 1}, '"never"'),
        ({"num_beams": 2, "length_penalty": float("nan")}, "length_penalty"),
        ({"beam_rules": "t5x", "length_penalty": -1}, "from 0"),
        ({"beam_rules": "t5x", "early_stopping": True}, "leave early_stopping out"),
        ({"beam_rules": "fairseq"}, "transformers"),
    ],
)
def test_mistakes(tiny, options, message):
    with pytest.raises(InputError, match=message):
        tiny.generate("one", **options)


def test_streams_and_lenience_are_refused(tiny, t5x_models, tiny_spiece):
    with pytest.raises(InputError, match="only at the end"):
        tiny.stream("one", num_beams=2)
    lossy = spec_jax.load(t5x_models / "v1_1-legacy", "lookup", tokenizer=tiny_spiece, lenience=0.5)
    with pytest.raises(InputError, match="lenience"):
        lossy.generate("one", num_beams=2)


@pytest.mark.slow
def test_the_commands(tiny, t5x_models, tiny_spiece, tmp_path, capsys):
    options = {
        "num_beams": 3,
        "num_return_sequences": 2,
        "max_new_tokens": 6,
        "early_stopping": True,
    }
    expected = tiny.generate("one", **options).sequences
    (source := tmp_path / "in.txt").write_text("one")
    loading = {"target": str(t5x_models / "v1_1-legacy"), "tokenizer": str(tiny_spiece)}
    flags = [f"--{name}={value}" for name, value in (loading | options).items()]
    assert main(["generate", *flags, "one"]) == 0
    assert capsys.readouterr().out.splitlines() == [each.text for each in expected]
    assert main(["generate", *flags, f"--input={source}"]) == 0
    record = json.loads(capsys.readouterr().out)
    assert [(s["tokens"], s["score"]) for s in record["sequences"]] == [
        (s.tokens, s.score) for s in expected
    ]

    bound = {"load": loading, "generate": options, "data": {"input": str(source)}}
    bound["infer"] = {"output_dir": str(tmp_path / "run"), "mode": "predict_with_aux"}
    bindings = [
        f"--gin.spec_jax.{part}.{k}={v!r}" for part, own in bound.items() for k, v in own.items()
    ]
    assert main(["infer", *bindings]) == 0
    record = json.loads(next((tmp_path / "run").glob("*-00001")).read_text())
    assert record["aux"]["scores"] == expected[0].score
    assert [each["prediction"] for each in record["sequences"]] == [each.text for each in expected]

    flags += [f"--draft={t5x_models / 'v1_0-orbax'}", "--tree=6", "--noxla_baseline", "--repeats=1"]
    assert main(["bench", *flags, f"--input={source}"]) == 0
    printed = capsys.readouterr().out
    assert "beam steps/round" in printed and "1/1" in printed and "A plain beam step" in printed
