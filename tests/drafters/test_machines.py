"""What is drafted on machines that the tests do not run on, from their published rates."""

import types

import pytest
from jax.sharding import AbstractMesh

from spec_jax.cli.model_sizes import find_config
from spec_jax.core.loop import Parts
from spec_jax.drafters.guess_source import GuessSource
from spec_jax.drafters.policy import DraftPolicy
from spec_jax.drafters.records import Acceptance, DraftShape, Load, RoundCosts
from spec_jax.hardware.choice import Placement, accelerator_placement
from spec_jax.hardware.costs import OPERATIONS_PER_LAYER, PassCost, Rates
from spec_jax.hardware.kernel.calls import KERNEL
from spec_jax.hardware.mesh import AXES
from spec_jax.hardware.traits import ACCELERATOR
from spec_jax.hardware.xla import XlaBackend
from spec_jax.jobs.upgrade_drafter import with_earlier_stopping
from spec_jax.models import whisper
from spec_jax.models.synthetic import abstract_model, for_platform
from spec_jax.runtime.engine import Engine

# With whether padding is skipped, as on the CPU kernel, and the bytes of a target's weight.
MACHINES = {
    "2 cores": (Rates(18e9, 60e9, 4e-6, 2e9), True, 2),
    "32 cores": (Rates(150e9, 1000e9, 8e-6, 2e9), True, 2),
    "T4": (Rates(300e9, 4e12, 4e-6, 12e9), False, 4),
    "H100": (Rates(3e12, 400e12, 3e-6, 50e9), False, 2),
    "v4": (Rates(1.2e12, 137e12, 2e-6, 24e9), False, 2),
}
# The weights and the layers of a decoding step.
SMALL, BASE, LARGE, XXL = (38e6, 6), (125e6, 12), (385e6, 24), (5.6e9, 24)


def costs(machine, target, draft, offloaded=0.0):
    rates, skips_padding, each = MACHINES[machine]

    def cost(weights, layers, each, operations, offloaded=0.0):
        size = weights * each
        return PassCost.of(rates, weights, size, layers * operations, offloaded * size)

    guess = cost(*draft, 1 if skips_padding else each, OPERATIONS_PER_LAYER)
    operations = (KERNEL if skips_padding else ACCELERATOR).target_operations
    checking = cost(*target, each, operations, offloaded)
    return RoundCosts(checking, guess, logits=32128 / rates.arithmetic)


def policy(machine, target, draft):
    traits = KERNEL if MACHINES[machine][1] else ACCELERATOR
    return DraftPolicy(traits, DraftShape(11), costs(machine, target, draft), 11, forest_depth=5)


def drafts(policy, rows, *record):
    return policy.choose(Load(rows, rows), Acceptance(*record)).shape.steps > 0


def most_rows_that_draft(policy):
    return max((2**n for n in range(10) if drafts(policy, 2**n)), default=0)


def test_a_batch_drafts_until_the_machines_arithmetic_is_busy():
    rows = {
        name: most_rows_that_draft(policy(name, LARGE if "cores" in name else XXL, SMALL))
        for name in MACHINES
    }
    assert 1 <= rows["2 cores"] < rows["32 cores"] <= rows["T4"] <= 32
    assert 64 <= min(rows["H100"], rows["v4"]) <= max(rows["H100"], rows["v4"]) < 512


@pytest.mark.parametrize("machine", MACHINES)
def test_a_draft_that_is_larger_than_its_target_is_never_used(machine):
    assert most_rows_that_draft(policy(machine, SMALL, BASE)) == 0


@pytest.mark.parametrize("machine", MACHINES)
def test_a_single_row_stops_drafting_once_few_guesses_are_accepted(machine):
    own = policy(machine, LARGE, SMALL)
    assert drafts(own, 1) and not drafts(own, 1, 10, 1000)


def test_on_a_fast_card_a_small_targets_draft_is_limited_by_its_operations():
    """There t5-small takes an eighth of t5-large's time for a step, with a tenth of its weights."""
    assert costs("H100", LARGE, SMALL).guess(1) > costs("H100", LARGE, SMALL).target(1) / 9
    assert costs("2 cores", LARGE, SMALL).guess(1) < costs("2 cores", LARGE, SMALL).target(1) / 15


def on_a_card(target, draft):
    """The target and its automatic drafter, with no weights."""
    card = types.SimpleNamespace(platform="gpu", compute_capability="9.0")
    target, draft = (
        abstract_model(
            find_config(size), accelerator_placement("auto", draft=is_draft, mesh=None, device=card)
        )
        for size, is_draft in ((target, False), (draft, True))
    )
    return target, GuessSource(draft).drafter(target, "auto", rates=MACHINES["H100"][0])


@pytest.mark.parametrize("size", ["large", "xxl"])
def test_a_card_checks_a_deep_tree_for_a_good_draft(size):
    target, drafter = on_a_card(size, "small")
    own = Engine(Parts(target, drafter)).policy
    assert own.choose(Load(), Acceptance(850, 1000)).shape[:2] == (7, 15)


def test_a_sampled_run_of_an_earlier_release_keeps_its_scan_length():
    """Release e3b0af1 gives this pair scans of 3 under the token rule."""
    target, drafter = on_a_card("large", "small")
    earlier = with_earlier_stopping(target, drafter)
    seeded = Load(deterministic=False)
    assert [each.policy.usual_shape(seeded).steps for each in (earlier, drafter)] == [3, 7]


def on_a_slice(data, model, source="small"):
    """The automatic drafter of T5 XXL on several v4 chips."""

    def placed(size, draft):
        mesh = AbstractMesh((data, model), AXES)
        placement = for_platform(accelerator_placement("auto", draft=draft, mesh=mesh), "tpu")
        return abstract_model(find_config(size), placement)

    guesses = GuessSource(exit_layer=6) if source == "layers" else GuessSource(placed(source, True))
    return guesses.drafter(placed("xxl", False), "auto", rates=MACHINES["v4"][0])


@pytest.mark.parametrize("source", ["small", "layers"])
def test_a_split_target_costs_what_one_device_computes(source):
    config = find_config("xxl")
    output = config.vocab_size * config.width  # This matrix is whole on every device.
    layers = config.step_parameters - output
    whole, batches, split = (
        on_a_slice(*mesh, source).policy.costs for mesh in [(1, 1), (8, 1), (1, 8)]
    )
    assert batches == whole
    assert split.target.per_token == pytest.approx((output + layers / 8) / 137e12)
    assert whole.target(1) / 8 < split.target(1) < whole.target(1) / 4
    if source == "layers":  # They are the target's own first quarter.
        assert split.guess.per_token == pytest.approx((output + layers / 4 / 8) / 137e12)
    else:
        assert split.guess == whole.guess


def test_a_split_target_is_given_shorter_drafts_but_a_seed_gives_the_same_text():
    whole, split = on_a_slice(1, 1, "large"), on_a_slice(1, 32, "large")
    assert split.policy.usual_shape(Load()).steps < whole.policy.usual_shape(Load()).steps
    seeded = Load(deterministic=False)
    assert split.policy.usual_shape(seeded) == whole.policy.usual_shape(seeded)
    assert split.min_chance == whole.min_chance


def test_a_forest_grows_with_the_arithmetic_that_is_free():
    def size(machine, target, rows=1):
        return policy(machine, target, SMALL).usual_shape(Load(rows, rows, beams=4)).nodes

    assert size("2 cores", LARGE) == 0 < size("T4", XXL) < size("v4", XXL) == size("H100", XXL)
    assert size("v4", XXL, rows=128) == 0


@pytest.mark.parametrize("machine", MACHINES)
def test_a_pass_that_waits_for_offloaded_weights_has_room_for_a_tree(machine):
    assert costs(machine, LARGE, SMALL).target.free_tokens == 0
    assert costs(machine, LARGE, SMALL, offloaded=0.8).target.free_tokens > 32


def test_a_drafts_prefill_of_audio_is_not_charged_for_logits():
    """Most of whisper-tiny's step is its output matrix, which no position of the audio meets."""
    config = whisper.layout(whisper.DEFAULTS | {"model_type": "whisper"}, {}).config
    tiny, rates = abstract_model(config, Placement(XlaBackend(), "float32")), MACHINES["2 cores"][0]
    prefill = GuessSource(model=tiny).drafter(tiny, "auto", rates=rates).policy.costs.prefill
    convolutions, layers = 3 * (80 + 384) * 384, 4 * (12 + 2) * 384**2
    assert prefill(1500) == pytest.approx(1500 * (convolutions + layers) / 60e9, rel=0.01)
