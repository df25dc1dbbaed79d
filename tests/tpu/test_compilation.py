"""The real programs, through the real TPU compiler. Run by scripts/test-tpu."""

import importlib.util
import os

import jax
import jax.numpy as jnp
import pytest

from spec_jax.cli.main import main
from spec_jax.cli.model_sizes import find_config
from spec_jax.core.sampling import Sampler
from spec_jax.hardware.mesh import make_mesh
from spec_jax.planning.chips import CHIPS, GIB, Slice
from spec_jax.planning.devices import absent_devices
from spec_jax.planning.plan import make_plan
from spec_jax.planning.programs import Programs
from spec_jax.planning.question import Question
from tests.tpu import hlo

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("libtpu") is None or "TPU_SKIP_MDS_QUERY" not in os.environ,
    reason="needs libtpu, kept from looking for a TPU: use scripts/test-tpu",
)


@pytest.mark.parametrize(
    "target, draft, options, weights, temporaries",
    [
        ("xxl", "small", {}, (20.8, 21), 1),
        ("xxl", "base", {}, (21.1, 21.3), 2),
        ("xxl", "large", {}, (22.1, 22.3), 2),
        ("11b", "t5_1_0_small", {}, (21.1, 21.3), 4),
        ("xxl", "small", {"chip": "v4-8", "tree": 32}, (5.6, 5.8), 1),
    ],
)
def test_a_generation_fits_and_its_loop_moves_nothing_large(
    target, draft, options, weights, temporaries
):
    """With sampling and both filters, which is the largest program. The copies that are looked for
    are bfloat16, so the draft is too."""
    question = Question(**options, draft_dtype="bfloat16")
    large, small = find_config(target), find_config(draft)
    compiled = Programs(question, large).generation(small, Sampler(1.0, 40, 0.9))
    memory, text = compiled.memory_analysis(), compiled.as_text()
    assert weights[0] < memory.argument_size_in_bytes / GIB < weights[1]
    assert memory.temp_size_in_bytes < temporaries * GIB

    instructions = hlo.loop_instructions(text)
    operations = {operation for _, operation in instructions}
    assert {"convolution", "log"} <= operations  # The matrix units, and the noise of sampling.
    assert not operations & hlo.HOST
    assert not [kind for kind, operation in instructions if operation == "sort" and "32128" in kind]
    assert any(name.startswith("all-reduce") for name in operations) == ("chip" in options)

    copied = hlo.copied_sizes(instructions)
    for config, ways in [(large, question.mesh_shape[1]), (small, 1)]:
        matrices = [s for name, s in config.parameter_shapes().items() if "relpos" not in name]
        shares = [
            (a // n, b // m)
            for a, b in (s for s in matrices if len(s) == 2)
            for n, m in [(1, 1), (ways, 1), (1, ways)]
        ]
        assert not copied & set(map(hlo.sizes, shares))
        cache = hlo.sizes([config.heads // ways, config.head_size])
        assert not [size for size in copied if size[:-1] == cache and size[-1] >= 512]


def test_verifying_8_tokens_is_estimated_at_about_one_step():
    programs = Programs(Question(), find_config("xxl"))
    assert 0.8 < programs.target_cycles(8) / programs.target_cycles(1) <= 1.25


def test_the_goals_that_have_never_been_compiled_are_reported(capsys):
    """A missed goal is printed and does not fail, since none of these has been seen to hold."""
    target, draft = find_config("xxl"), find_config("small")

    def planned(**question):
        return make_plan(Question(**question), "xxl", target, {"small": draft})["drafts"][0]

    row, beams = planned(), planned(num_beams=4)
    offloaded = planned(chip="v5e", memory_limit="12GiB")
    assert row["compiled"] and offloaded["host_bytes"] > 8 * GIB
    step = min(row["passes"][name]["cycles"] for name in ("plain step", "verification"))
    round_cost = Programs(Question(gamma=7), target).round_cycles(draft) / step
    with capsys.disabled():
        print(f"\nc: {row['c']:.3f} (goal: at most 0.020)")
        print(f"a round at γ = 7: {round_cost:.2f} plain steps (goal: at most 1.25)")
        print(f"speed-up: {row['speedup']:.2f} (goal: 3.5)")
        print(f"with 4 beams: {beams['speedup']:.2f} (goal: 2)")
        print(f"fits one v5e with a memory limit: {offloaded['fits']} (goal: True)")


def test_the_reader_finds_a_copy_and_a_host_transfer():
    def step(_, pair):
        jax.debug.print("{}", pair[0][0, 0])
        return pair[1].at[0, 0].add(1), pair[0].T

    device = jax.sharding.SingleDeviceSharding(absent_devices(Slice.named("v4"))[0])
    big = jax.ShapeDtypeStruct((16384, 16384), jnp.bfloat16, sharding=device)
    program = jax.jit(lambda pair: jax.lax.fori_loop(0, 9, step, pair)).lower((big, big))
    instructions = hlo.loop_instructions(program.compile().as_text())
    assert (16384, 16384) in hlo.copied_sizes(instructions)
    assert hlo.HOST & {operation for _, operation in instructions}


def test_the_command(capsys):
    assert main(["plan", "--target=t5_1_0_small", "--draft=t5_1_0_small", "--chip=v5e"]) == 0
    assert "the TPU compiler's figures" in capsys.readouterr().out


@pytest.mark.parametrize("kind", [name for name, chip in CHIPS.items() if not chip.card])
@pytest.mark.parametrize("chips", [4, 32])
def test_slices_have_their_chips(kind, chips):
    devices = absent_devices(Slice.named(f"{kind}-{chips * CHIPS[kind].cores}"))
    assert make_mesh(len(devices), devices).size == chips * CHIPS[kind].devices
