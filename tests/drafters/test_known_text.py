import jax.numpy as jnp
import numpy as np
import pytest

from spec_jax import InputError, Parts, Request, RowOptions, Session, Tokens, TokenVerifier
from spec_jax.drafters.guess_source import GuessSource
from spec_jax.drafters.prediction import Predictions
from spec_jax.runtime.engine import Engine
from spec_jax.runtime.requests import Prediction
from tests import tiny
from tests.conftest import PROMPTS

WORD_STARTS = np.arange(200) < 100  # The ids from 100 on carry a word on.
TEXT = [1, 2, 102, 3, 4, 5, 105, 106, 6, 7, 8, 9, 2, 102, 10, 11]


@pytest.mark.parametrize(
    "output, following",
    [
        ([], 1),
        (TEXT[:4], 4),
        (TEXT[:14], 10),  # Its last two tokens occur earlier too.
        ([*TEXT[:5], 50], 6),  # Another word has replaced one of three tokens.
        ([*TEXT[:5], 50, 150], 6),
        ([*TEXT[:6], 150], 6),  # The word ends differently.
        ([*TEXT[:5], 50, 5], 105),  # A word was put in.
        ([*TEXT[:5], 7], 8),  # Two were left out.
        ([*range(60, 90), 6, 7, 8], 9),
    ],
)
def test_it_finds_its_place(output, following):
    predictions = Predictions(jnp.array([TEXT + [-1] * 8]), jnp.array(WORD_STARTS))
    text = Tokens(jnp.array([[7, 8, *output, 0]]), jnp.array([2 + len(output)]))
    assert TEXT[predictions.place(text, jnp.array([len(output)])).start[0]] == following


@pytest.mark.parametrize("with_draft", [True, False])
def test_a_prediction_changes_only_the_number_of_rounds(decoder, with_draft):
    prompt = f"{PROMPTS[0]} It comes back in the evening, unless the weather is too bad for it."
    own = decoder if with_draft else decoder.without_draft()
    plain = decoder.without_draft().generate(prompt)
    edited = " ".join("Kartoffel" if n == 8 else w for n, w in enumerate(plain.text.split()))
    results = [own.generate(prompt, prediction=each) for each in (plain.text, edited, "Of no use.")]
    assert all((r.tokens, r.logprobs) == (plain.tokens, plain.logprobs) for r in results)
    assert results[0].stats.tokens_per_round >= 8 and results[1].stats.tokens_per_round >= 4
    assert with_draft or results[2].stats.drafted <= 10


@pytest.mark.slow
def test_each_prompt_may_have_its_own(decoder):
    plain, options = decoder.without_draft(), {"temperature": 0.8, "seed": 1}
    wanted = plain.generate(PROMPTS[:2], **options)
    results = plain.generate(PROMPTS[:2], prediction=[None, wanted[1].text], **options)
    assert [each.tokens for each in results] == [each.tokens for each in wanted]
    assert results[0].stats.accepted == 0 < results[1].stats.accepted
    with pytest.raises(InputError, match="1 predictions for 2 prompts"):
        plain.generate(PROMPTS[:2], prediction=["a"])
    with pytest.raises(InputError, match="beam search takes no prediction"):
        plain.generate(PROMPTS[0], prediction="a", num_beams=2)


def run(parts, request):
    session, updates = Session(Engine(parts, None, 4, 40), [-1], 1), []
    session.submit(request)
    while len(session):
        updates += session.step()
    return [token for update in updates for token in update.tokens], updates[-1].rounds


@pytest.mark.parametrize(
    "kind", ["tree", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("head", "lookup"))]
)
def test_it_goes_with_every_kind_of_draft(kind):
    target, options = tiny.tiny_model(tiny.T5), RowOptions(40, temperature=2.0)
    source = {
        "tree": GuessSource(target),
        "head": GuessSource(head=tiny.random_head(target)),
        "lookup": GuessSource(target, lookup=True),
    }[kind]
    drafter = source.drafter(target, 2, 4 if kind == "tree" else None)
    wanted, _ = run(Parts(target), Request([1, 2], options))
    prediction = Prediction(wanted[:20] + wanted[22:], np.ones(4, bool))
    request = Request([1, 2], options, prediction=prediction)
    tokens, rounds = run(Parts(target, drafter), request)
    assert tokens == wanted and rounds < 12
    with pytest.raises(InputError, match="would change the text"):
        run(Parts(target, drafter, TokenVerifier()), request)
