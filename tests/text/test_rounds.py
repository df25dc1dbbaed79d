from xml.etree import ElementTree

import numpy as np
import pytest

import spec_jax
from spec_jax.runtime.scoring import answer_log_probs
from spec_jax.text.rounds import Rounds, RoundText
from tests.conftest import PROMPTS


@pytest.mark.parametrize("tree", [None, pytest.param(6, marks=pytest.mark.slow)])
def test_the_rejected_guess_is_the_drafts_own_choice(t5x_models, tiny_spiece, tree):
    models = t5x_models / "v1_1-legacy", t5x_models / "v1_0-orbax"
    decoder = spec_jax.load(*models, tokenizer=tiny_spiece, gamma=2, tree=tree)
    result = decoder.generate("The ferry", record_rounds=True, max_new_tokens=12)
    draft = decoder.engine.parts.drafter.guesser.model
    choices = answer_log_probs(draft, decoder.encode("The ferry"), result.tokens).argmax(1)
    guesses = choices[np.array(result.sources) == "corrected"]
    assert len(guesses) > 2 and len(result.rounds) == result.stats.rounds
    assert [each.rejected for each in result.rounds if each.rejected] == [
        decoder.encoder.token_bytes.shown(guess).decode() for guess in guesses
    ]


def test_the_rounds_spell_the_answer_and_change_nothing(decoder):
    plain, result = (decoder.generate(PROMPTS[0], record_rounds=each) for each in (False, True))
    assert "".join(each.accepted + each.own for each in result.rounds) == f" {plain.text}</s>"
    assert plain.rounds is None and plain.stats == result.stats


def test_the_drawings_escape_the_models_text():
    rounds = Rounds([RoundText("A <b>", " c", " d\n"), RoundText("", "", "\033[2J")])
    assert str(rounds).splitlines()[:2] == [" 1 (A <b>) [c] {d\\n}", " 2 A <b> d\\n{\\x1b[2J}"]
    assert "\033[2J" not in rounds.for_terminal() and "\033[32mA <b>" in rounds.for_terminal()
    for drawing in (rounds.as_svg(), rounds._repr_html_()):
        assert " 1 A <b> c d\\n" in "".join(ElementTree.fromstring(drawing).itertext())
