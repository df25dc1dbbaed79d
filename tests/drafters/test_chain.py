import numpy as np

from spec_jax.core.loop import Source
from tests.tables import Table, naive_greedy, rows, run, speculate, table

TARGET = Table(30 * table(vocab=50).logits)  # Sure of itself.


def paced(draft):
    output = run(speculate(TARGET, draft, 8, min_chance=0.3), range(8), 200, capacity=200)
    assert rows(output) == [naive_greedy(TARGET, prompt, 200) for prompt in range(8)]
    return output


def test_a_good_draft_gets_long_rounds():
    output = paced(TARGET)
    assert output.lengths.sum() / output.rounds.sum() > 7


def test_an_unsure_draft_stops_early_until_it_has_proved_right():
    sources = paced(Table(TARGET.logits / 30)).sources
    assert (sources[:, :2] == [Source.DRAFT, Source.TARGET]).all()
    assert (sources[:, 100:] == Source.DRAFT).mean() > 0.75


def test_a_confidently_wrong_draft_sits_out_but_is_still_probed():
    output = paced(Table(-TARGET.logits))
    assert output.drafted.sum() / output.rounds.sum() < 0.35
    assert (output.sources[:, -40:] == Source.CORRECTED).any(1).all()


def test_a_draft_catches_up_after_sitting_out():
    """It is right in only a third of the states, which it can tell apart only with a true cache."""
    draft = Table(np.where(np.arange(101)[:, None] % 3 == 0, TARGET.logits, -TARGET.logits))
    output = paced(draft)
    guessed = output.sources != Source.TARGET
    assert (~guessed[:, 1:] & ~guessed[:, :-1]).any()
    for prompt, tokens in enumerate(rows(output)):
        for place in np.flatnonzero(guessed[prompt]):
            right = draft.after([prompt], tokens[:place]).argmax() == tokens[place]
            assert right == (output.sources[prompt, place] == Source.DRAFT)


def test_a_fixed_gamma_never_backs_off():
    output = run(speculate(TARGET, Table(-TARGET.logits), 1), [0], 30)
    assert output.drafted == output.rounds == 30
