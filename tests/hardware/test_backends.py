"""Both backends against NumPy, on shapes that fit no vector or panel."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit, ndtr, softmax

from spec_jax.hardware.backend import KeyValues, Norm, Projection, RelativeBias
from spec_jax.hardware.kernel.build import load_kernel
from spec_jax.hardware.kernel.calls import KernelBackend
from spec_jax.hardware.precision import convert, fits_bfloat16
from spec_jax.hardware.xla import XlaBackend

STORAGES = ["float32", "bfloat16", "float16", "int8"]
ACTIVATIONS = {
    "none": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    "exact_gelu": lambda x: x * ndtr(x),
    "silu": lambda x: x * expit(x),
}


@pytest.fixture
def kernel():
    assert load_kernel(), "these tests need a C++ compiler"
    return KernelBackend()


@pytest.fixture(params=["kernel", "xla"])
def backend(request, kernel):
    return kernel if request.param == "kernel" else XlaBackend()


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def stored(matrix, storage):
    values, scales = convert(matrix.T, storage)
    return values.astype(np.float64).T * (1 if scales is None else scales)


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize(
    "rows, depth, columns", [(1, 1, 1), (2, 65, 63), (5, 130, 65), (13, 257, 515), (401, 19, 130)]
)
def test_products(backend, storage, rows, depth, columns):
    x, matrix = normal(1, rows, depth), normal(depth, columns)
    placed = Projection(backend.place_matrix(matrix, storage, transposed=False))
    (ours,) = backend.project(x, np.ones((1, rows), bool), [placed])
    rounds_inputs = storage == "int8" and backend.traits.integer_products
    error = 0.05 * depth**0.5 if rounds_inputs else 1e-4  # test_integer_products.py has its bits.
    np.testing.assert_allclose(ours, x @ stored(matrix, storage), atol=error)
    np.testing.assert_allclose(stored(matrix, storage), matrix, atol=0.025)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_norm_bias_activation_and_residual(backend, activation):
    x, scale, residual, bias = normal(2, 4, 37), normal(37), normal(2, 4, 70), normal(70)
    first, second = 4 * normal(37, 70), normal(37, 9)
    live = np.array([[1, 1, 0, 0], [1, 0, 1, 1]], bool)
    projections = [
        Projection(backend.place_matrix(first, "float32", False), bias),
        Projection(backend.place_matrix(second, "float32", False)),
    ]
    ours = backend.project(
        x, live, projections, norm=Norm(scale, 0.1), activation=activation, residual=residual
    )
    normed = np.float64(x) / np.sqrt((x**2).mean(-1, keepdims=True) + 0.1) * scale
    expected = [ACTIVATIONS[activation](normed @ first + bias) + residual, normed @ second]
    for result, wanted in zip(map(np.asarray, ours), expected, strict=True):
        np.testing.assert_allclose(result[live], wanted[live], atol=5e-5)
        assert np.isfinite(result).all()


@pytest.mark.parametrize("storage", STORAGES)
def test_embedding(backend, storage):
    table, ids = normal(131, 7), np.array([[0, 63, 64, 130]])
    ours = backend.embed(backend.place_matrix(table, storage, transposed=True), ids)
    np.testing.assert_allclose(ours, stored(table.T, storage).T[ids], rtol=1e-6)


@pytest.mark.parametrize(
    "width, heads, groups, slots, size",
    [(1, 1, 1, 1, 1), (3, 4, 2, 17, 3), (7, 2, 2, 100, 64), (31, 6, 1, 45, 128), (2, 3, 3, 9, 80)],
)
def test_attention(backend, width, heads, groups, slots, size):
    rng = np.random.default_rng(0)
    queries, table = normal(2, width, heads, size), normal(heads, 8)
    keys, values = normal(2, groups, slots, size), normal(2, groups, slots, size, seed=1)
    mask = rng.random((2, width, slots)) < 0.6
    mask[..., 0] = True
    buckets = rng.integers(8, size=mask.shape, dtype=np.uint8)
    ours = backend.attend(
        queries.reshape(2, width, -1),
        KeyValues(keys, values),
        mask,
        RelativeBias(table, buckets),
        0.5,
    )
    keys, values = (np.float64(x).repeat(heads // groups, 1) for x in (keys, values))
    scores = 0.5 * np.einsum("bthd,bhsd->hbts", queries, keys) + table[:, buckets]
    expected = np.einsum("hbts,bhsd->bthd", softmax(np.where(mask, scores, -np.inf), -1), values)
    np.testing.assert_allclose(ours, expected.reshape(2, width, -1), atol=2e-5)


@pytest.mark.parametrize("heads, slots, size", [(1, 1, 1), (3, 70, 5), (2, 333, 64)])
def test_an_encoders_attention_equals_the_general_one(backend, heads, slots, size):
    queries = normal(2, slots, heads * size)
    cache = KeyValues(normal(2, heads, slots, size), normal(2, heads, slots, size, seed=1))
    mask = np.arange(slots) < np.array([[slots], [slots // 2 + 1]])
    ours = np.asarray(backend.attend(queries, cache, mask, scale=0.3))
    general = XlaBackend().attend(queries, cache, mask[:, None].repeat(slots, 1), scale=0.3)
    np.testing.assert_allclose(ours[mask], np.asarray(general)[mask], atol=2e-5)


def test_each_row_is_written_at_its_own_slot(backend):
    before, new = normal(2, 3, 9, 5), normal(2, 4, 15)
    cache = KeyValues(jnp.asarray(before), jnp.asarray(-before))
    after = backend.write(cache, new, -new, np.array([0, 5], np.int32))
    expected = before.copy()
    for row, start in enumerate([0, 5]):
        expected[row, :, start : start + 4] = new[row].reshape(4, 3, 5).swapaxes(0, 1)
    np.testing.assert_array_equal(after, [expected, -expected])
    np.testing.assert_array_equal(cache.keys, before)


@pytest.mark.parametrize("storage", STORAGES)
def test_a_rows_product_is_the_same_bits_among_any_others(kernel, storage):
    x, norm = normal(1, 14, 300), Norm(normal(300), 1e-6)
    matrix = [Projection(kernel.place_matrix(normal(300, 700), storage, False))]

    def first(count):
        live = np.arange(14)[None] < count
        return np.asarray(kernel.project(x, live, matrix, norm=norm, activation="gelu")[0])[0]

    with ThreadPoolExecutor(4) as threads:  # They also compete for the kernel's own.
        results = list(threads.map(first, range(15)))
    for count, result in enumerate(results):
        np.testing.assert_array_equal(result[:count], results[-1][:count])
        assert not result[count:].any()


@pytest.mark.parametrize("storage", STORAGES)
def test_many_rows_give_the_same_bits_as_one(kernel, storage):
    """For many rows, the kernel first widens two-byte weights to float32."""
    x = normal(1, 150, 300)
    matrix = [Projection(kernel.place_matrix(normal(300, 200), storage, False))]
    (together,) = kernel.project(x, np.ones((1, 150), bool), matrix)
    for row in (0, 77, 149):
        (alone,) = kernel.project(x[:, row : row + 1], np.ones((1, 1), bool), matrix)
        np.testing.assert_array_equal(alone[0, 0], together[0, row])


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("depth", [67, 1030])
def test_skipping_zeros_changes_no_bit(kernel, storage, depth):
    """Rows that are mostly zero are multiplied by other code, unless they are among full rows."""
    sparse = np.where(normal(1, 9, depth, seed=1) > 2, normal(1, 9, depth), np.float32(-0.0))
    sparse[0, 0, [0, -1]], sparse[0, 1], sparse[0, 2, -1], sparse[0, 4, 64] = 3, 0, np.nan, np.inf
    matrix = [Projection(kernel.place_matrix(normal(depth, 130), storage, False), normal(130))]
    (alone,) = kernel.project(sparse, np.ones((1, 9), bool), matrix)
    mixed = np.concatenate([normal(1, 20, depth), sparse], 1)
    (among,) = kernel.project(mixed, np.ones((1, 29), bool), matrix)
    np.testing.assert_array_equal(alone, among[:, 20:])
    assert np.isfinite(alone[0]).all(1).tolist() == [row not in (2, 4) for row in range(9)]


def test_every_finite_float16_is_read_exactly(kernel):
    values = np.arange(2**16, dtype=np.uint16).view(np.float16)
    matrix = values[np.isfinite(values)].astype(np.float32)[None]
    placed = [Projection(kernel.place_matrix(matrix, "float16", False))]
    (ours,) = kernel.project(np.ones((1, 1, 1), np.float32), np.ones((1, 1), bool), placed)
    np.testing.assert_array_equal(ours[0], matrix)


def test_attention_is_the_same_bits_in_any_block_and_never_reads_spare_slots(kernel):
    queries, keys, values = normal(1, 9, 128), normal(1, 2, 60, 64), normal(1, 2, 60, 64, seed=1)
    mask = (np.arange(60) <= 28 + np.arange(9)[:, None])[None]
    keys[:, :, 37:] = values[:, :, 37:] = np.nan
    block = np.asarray(kernel.attend(queries, KeyValues(keys, values), mask))
    assert np.isfinite(block).all()
    for t in range(9):
        alone = kernel.attend(queries[:, t : t + 1], KeyValues(keys, values), mask[:, t : t + 1])
        np.testing.assert_array_equal(alone[:, 0], block[:, t])


@pytest.mark.parametrize("slots, size", [(3, 5), (131, 64)])
def test_a_bfloat16_cache_is_a_float32_one_of_rounded_numbers(kernel, slots, size):
    queries, keys, values = (normal(2, slots, 3 * size, seed=seed) for seed in range(3))
    # All in the last slot of one row. The third becomes infinite only when it is rounded.
    keys[1, -1, 0], values[1, -1, [size, 2 * size]] = (
        np.uint32(2**31 - 1).view("f4"),
        (np.inf, 3.4e38),
    )
    causal = np.tri(slots, dtype=bool)[None].repeat(2, 0)

    def attended(backend, keys, values):
        (cache,) = backend.new_caches(1, (2, 3, slots, size))
        cache = backend.write(cache, keys, values, np.zeros(2, np.int32))
        mixed = [backend.attend(queries, cache, mask) for mask in (causal, causal[:, -1])]
        return *mixed, cache.keys_of(0, [2, 0])

    ours = attended(KernelBackend("bfloat16"), keys, values)
    with np.errstate(all="ignore"):
        rounded = (np.float32(each.astype(jnp.bfloat16)) for each in (keys, values))
        np.testing.assert_equal(*jax.tree.map(np.asarray, (ours, attended(kernel, *rounded))))
    assert np.isfinite(ours[0][:, :-1]).all() and np.isnan(ours[0][1, -1]).all()


def test_the_kernel_refuses_what_would_overrun_its_memory(kernel):
    matrix = [Projection(kernel.place_matrix(normal(8, 8), "float32", False))]
    with pytest.raises(ValueError, match="shape"):
        kernel.project(normal(1, 2, 9), np.ones((1, 2), bool), matrix)
    cache = KeyValues(normal(1, 1, 4, 2), normal(1, 1, 4, 2))
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="does not fit"):
        jax.block_until_ready(kernel.write(cache, normal(1, 2, 2), normal(1, 2, 2), np.array([3])))


def test_one_stray_bit_keeps_a_matrix_in_float32():
    matrix = normal(9, 9).astype(jnp.bfloat16).astype(np.float32)
    assert fits_bfloat16(matrix.T)
    np.testing.assert_array_equal(convert(matrix.T, "bfloat16")[0].astype(np.float32), matrix.T)
    matrix[8, 8] = np.nextafter(matrix[8, 8], np.float32(9))
    assert not fits_bfloat16(matrix.T)
