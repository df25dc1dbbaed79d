import itertools

import pytest

from spec_jax import Request, RowOptions
from spec_jax.runtime.windows import longest_first, windows


@pytest.mark.parametrize(
    "length, batch_size, size", [(5, 1, 1), (5, 4, 32), (5, 32, 256), (500, 32, 96), (8000, 2, 6)]
)
def test_a_window_is_bounded_and_reads_nothing_ahead(length, batch_size, size):
    drawn = itertools.count()
    requests = (Request([1] * length) for _ in drawn)
    assert len(next(windows(requests, batch_size))) == size == next(drawn)


def test_the_order_of_submission():
    def order(batch_size, **options):
        return longest_first(
            [Request([1] * n, RowOptions(**options)) for n in (2, 9, 2, 5)], batch_size
        )

    assert order(4) == order(2, logits_fn=print) == [1, 3, 0, 2]
    assert order(4, logits_fn=print) == [0, 1, 2, 3]
