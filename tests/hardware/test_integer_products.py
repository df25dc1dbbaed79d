"""The kernel's int8 product, which rounds its inputs a group at a time."""

import platform
import subprocess
from pathlib import Path

import numpy as np
import pytest

import spec_jax
from spec_jax.hardware import host
from spec_jax.hardware.backend import Norm, Projection
from spec_jax.hardware.kernel.build import FLAGS, SOURCES
from spec_jax.hardware.precision import convert
from tests.conftest import FLAN_SMALL, PROMPTS, T5_SMALL
from tests.hardware.test_backends import kernel, normal, stored  # noqa: F401

GROUP = 64
AVX2, AVX512 = "-mavx2 -mfma", "-mavx512f -mfma"


@pytest.fixture
def multiply(kernel):  # noqa: F811
    def multiply(x, matrix, widened=False, **options):
        panels = kernel.place_matrix(matrix, "int8", False)
        weights = [Projection(panels.widened() if widened else panels)]
        (y,) = kernel.project(x[None], np.ones((1, len(x)), bool), weights, **options)
        return np.asarray(y)[0]

    return multiply


@pytest.mark.parametrize(
    "flags, needs, instruction",
    [
        ("", "", ""),
        (AVX2, "avx2", "vpmaddubsw"),
        (f"{AVX2} -mavxvnni", "avx_vnni", "vpdpbusd"),
        (f"{AVX512} -mavx512bw", "avx512bw", "vpmaddubsw"),
        (f"{AVX512} -mavx512bw -mavx512vnni", "avx512_vnni", "vpdpbusd"),
    ],
)
def test_every_instruction_set_gives_the_bits_of_scalar_code(flags, needs, instruction, tmp_path):
    if needs and needs not in host.processor()["features"].split():
        pytest.skip(f"this {platform.machine()} processor has no {needs}")
    source, assembly = Path(__file__).with_name("integer_product.cc"), tmp_path / "program.s"
    command = ["c++", *FLAGS, *flags.split(), f"-I{SOURCES}"]
    subprocess.run([*command, "-S", source, "-o", assembly], check=True)
    assert instruction in assembly.read_text()
    subprocess.run(["c++", assembly, "-o", tmp_path / "program"], check=True)
    run = subprocess.run([tmp_path / "program"], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout


@pytest.mark.parametrize("depth", [2, 67, 256, 1001])
def test_whole_numbers_that_need_no_rounding_give_the_exact_product(multiply, depth):
    rng = np.random.default_rng(depth)
    x, matrix = rng.integers(-63, 64, (7, depth)), rng.integers(-127, 128, (depth, 131))
    x[:, ::GROUP], x[:, 1::GROUP], matrix[0] = 127, 0, -127  # So that every scale is 1.
    np.testing.assert_array_equal(multiply(np.float32(x), np.float32(matrix)), x @ matrix)


@pytest.mark.parametrize("value", [1e-30, -63.5, 1.0, 65504.0, -1e30])
def test_the_largest_sums_do_not_saturate(multiply, value):
    x, matrix = np.full((1, 16384), value, np.float32), np.tile(np.float32([1, -1]), (16384, 1))
    np.testing.assert_allclose(multiply(x, matrix), np.float64(x) @ matrix, rtol=1 / 120)


def test_an_outlier_coarsens_only_its_own_group(multiply):
    """T5's activations have a few values that are thousands of times the rest."""
    x, matrix = normal(5, 1024), normal(1024, 70)
    x[:, 700], matrix[640:704] = 1e5, 0
    np.testing.assert_allclose(multiply(x, matrix), x @ stored(matrix, "int8"), atol=1.6)


def test_an_outlier_itself_is_kept(multiply):
    x, matrix = np.zeros((1, 300), np.float32), normal(300, 70)
    x[0, 299] = -3e7
    np.testing.assert_allclose(multiply(x, matrix), x @ stored(matrix, "int8"), rtol=1 / 240)


@pytest.mark.parametrize("norm", [None, Norm(normal(130), 1e-6)])
@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf, -np.inf])
def test_a_number_that_is_not_finite_spoils_its_whole_row_and_no_other(multiply, bad, norm):
    x, matrix = normal(9, 130), normal(130, 70)
    expected = multiply(x, matrix, norm=norm, activation="relu").copy()
    rows = [0, 3, 4, 8]
    x[rows, [0, 63, 65, 129]], expected[rows] = bad, np.nan
    np.testing.assert_array_equal(multiply(x, matrix, norm=norm, activation="relu"), expected)


def test_zeros_give_zeros(multiply):
    x, matrix = normal(3, 200), normal(200, 70)
    x[0], x[1], x[2, :GROUP], matrix[:, 5] = 0, 1e-44, -0.0, 0
    ours = multiply(x, matrix)
    assert not ours[:2].any() and not ours[:, 5].any()
    np.testing.assert_allclose(ours, x @ stored(matrix, "int8"), atol=0.7)


def test_widened_weights_are_multiplied_as_floats(multiply, kernel):  # noqa: F811
    x, matrix = normal(3, 67), normal(67, 70)
    numbers, scales = convert(matrix.T, "int8")
    floats = [Projection(kernel.place_matrix(np.float32(numbers), "float32", True))]
    (unscaled,) = kernel.project(x[None], np.ones((1, 3), bool), floats)
    np.testing.assert_array_equal(multiply(x, matrix, widened=True), unscaled[0] * scales)


@pytest.mark.optimized
@pytest.mark.parametrize("shape", [{"gamma": 3}, {"tree": 6}], ids=str)
def test_an_int8_target_gives_its_own_text_with_any_draft_and_in_any_batch(shape):
    decoder = spec_jax.load(T5_SMALL, FLAN_SMALL, dtype="int8", **shape)
    drafted = decoder.generate(PROMPTS, max_new_tokens=24)
    alone = decoder.without_draft().generate(PROMPTS, max_new_tokens=24, batch_size=1)
    assert [(r.tokens, r.logprobs) for r in drafted] == [(r.tokens, r.logprobs) for r in alone]
    assert drafted[0].text.startswith("Die Fähre") and drafted[0].stats.accepted
