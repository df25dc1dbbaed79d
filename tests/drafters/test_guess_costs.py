import numpy as np

from spec_jax.core.loop import Parts
from spec_jax.core.verifiers import TokenVerifier
from spec_jax.drafters.chain import Chain
from spec_jax.drafters.forest_choice import ForestShape, paying_shape
from spec_jax.drafters.guess_costs import Acceptance, GuessCosts
from spec_jax.drafters.model import ModelGuesser
from spec_jax.hardware.costs import PassCost
from tests.tables import Table, naive_greedy, near, rows, run, table

TARGET = Table(4 * table(vocab=20).logits)


def guess_costs(free_tokens, skips_padding=True):
    """A pass over `free_tokens` tokens is as much arithmetic as reading."""
    target = PassCost(1, 1 / free_tokens, skips_padding)
    return GuessCosts(target, PassCost(0.05, 0.05 / free_tokens), PassCost(), gamma=11)


def test_drafting_stops_where_arithmetic_sets_the_pace():
    assert [guess_costs(8).saving(rows, rows) > 0 for rows in (1, 2, 4, 12, 32)] == [1, 1, 1, 0, 0]
    assert [guess_costs(8).saving(load, 32) > 0 for load in (1, 2, 8)] == [1, 1, 0]
    assert guess_costs(240).saving(32, 32) > 0


def test_where_padding_is_computed_the_rows_count_and_not_the_load():
    assert guess_costs(8, skips_padding=False).saving(1, 32) < 0
    widths = [guess_costs(240, skips_padding=False).widest(rows) for rows in (1, 32, 128)]
    assert widths[0] == 11 > widths[1] > widths[2]


def test_each_row_guesses_less_in_a_fuller_batch():
    parts = Parts(
        TARGET, Chain(ModelGuesser(near(TARGET)), 11, 0.1, guess_costs(12)), TokenVerifier()
    )
    drafted = []
    for load in (1, 4, 8):
        output = run(parts, [3] * 8, np.where(np.arange(8) < load, 200, 0), capacity=200)
        assert rows(output)[0] == naive_greedy(TARGET, 3, 200)
        drafted.append(output.drafted[0] / output.rounds[0])
    assert drafted[0] > drafted[1] > drafted[2] > 0


def test_a_scan_follows_the_record_but_not_for_a_small_gain():
    costs = guess_costs(240, skips_padding=False)
    records = [(10, 300), (150, 300), (0, 0), (295, 300)]
    seen = [costs.having_seen(Acceptance(*record)) for record in records]
    assert [each.scan_length(1) for each in seen] == [1, 3, 7, 11]
    between = costs.having_seen(Acceptance(195, 300))
    assert (between.scan_length(1), between.scan_length(1, current=3)) == (7, 3)


def test_a_forest_is_as_large_as_pays():
    def shape(free_tokens, rows=1):
        costs = guess_costs(free_tokens)
        return paying_shape(costs.target, costs.guess, 4, rows)

    assert (shape(240), shape(240, rows=64), shape(4)) == ((64, 25, 5), None, None)
    shapes = [ForestShape.of_size(size, 4) for size in (2, 16, 32)]
    assert shapes == [(2, 2, 1), (16, 10, 3), (32, 12, 5)]
