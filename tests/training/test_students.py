import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import traverse_util
from scipy.spatial.distance import jensenshannon
from scipy.stats import entropy

from spec_jax.core.protocols import Outcome, Tokens
from spec_jax.core.sampling import Sampler
from spec_jax.drafters.head import HeadGuesser
from spec_jax.runtime.scoring import read_answers
from spec_jax.training.batches import Batches, Pair
from spec_jax.training.objective import Objective, Prediction
from spec_jax.training.students import HeadStudent, ModelStudent
from tests.tiny import CAUSAL, T5, random_head, tiny_model

PAIR = Pair([1, 2, 3, 1], [2, 0, 1, 1, 3, 2, 0])


@pytest.mark.parametrize("config", [T5, CAUSAL], ids=["t5", "causal"])
def test_a_head_is_trained_on_just_what_it_sees_when_decoding(config):
    """So no anchor sees a later token, and none is trained to rely on one."""
    target, batch = tiny_model(config), Batches([PAIR], 1, 0, None).at(0)
    head = random_head(target, sources=(0, 1), rank=2)

    @jax.jit
    def both_ways():
        reading = read_answers(target, batch.prompts, batch.answers)
        tensors = head.params | {"target": {"token_embedder": {"embedding": head.embedding}}}
        tensors["target"]["decoder"] = {"logits_dense": {"kernel": head.output}}
        tensors = traverse_util.flatten_dict(tensors, sep="/")
        student = HeadStudent(head.config, head.backend)
        trained = student.predict(tensors, batch, reading, jax.random.key(0))

        guesser, start = HeadGuesser(head), reading.block.start
        state = guesser.init(batch.prompts, reading.prefill, 7)
        state = guesser.update(state, Outcome(start, None, jnp.array([1]), reading.scores.hidden))
        opening = reading.prefill.text
        text = Tokens(jnp.pad(opening.ids, ((0, 0), (0, 7))), opening.lengths)
        guesses = []
        for known in (2, 3, 4):
            guess, state = guesser.guess(state, text.append(batch.answers.ids, known), start >= 0)
            guesses.append(guess)
        return trained, guesses

    trained, guesses = both_ways()
    anchor = trained.places[0, :, 0].tolist().index(2)
    logits, odds = trained.logits[0, anchor], trained.odds[0, anchor]
    np.testing.assert_allclose([each.logits[0] for each in guesses], logits, atol=1e-4)
    np.testing.assert_allclose([g.chance[0] for g in guesses], jax.nn.sigmoid(odds), atol=1e-4)


def test_gradients_reach_every_weight_of_a_decoder_only_model():
    random, batch = np.random.default_rng(0), Batches([PAIR], 1, 0, None).at(0)
    tensors = {name: random.normal(size=shape) for name, shape in CAUSAL.parameter_shapes().items()}
    target = tiny_model(CAUSAL)

    def loss(tensors):
        reading = read_answers(target, batch.prompts, batch.answers)
        guess = ModelStudent(CAUSAL, target.module.backend).predict(tensors, batch, reading, None)
        return Objective("reverse_kl", 0, Sampler())(
            guess, reading.scores.logits, batch.answers.ids
        )

    gradients = jax.jit(jax.grad(lambda tensors: loss(tensors).loss))(tensors)
    assert all(0 < np.abs(gradient).sum() < np.inf for gradient in gradients.values())


P, Q = np.array([0.5, 0.3, 0.2]), np.array([0.1, 0.6, 0.3])


@pytest.mark.parametrize(
    "divergence, expected",
    [
        ("forward_kl", entropy(P, Q)),
        ("reverse_kl", entropy(Q, P)),
        ("jensen_shannon", jensenshannon(P, Q) ** 2),
        ("total_variation", 0.8),
    ],
)
def test_the_loss_and_alpha_of_a_block(divergence, expected):
    def twice(probabilities):
        return jnp.log(jnp.array([[probabilities] * 2]))

    draft = Prediction(twice(Q)[None], jnp.array([[[0, 1]]]), jnp.ones((1, 1, 2), bool))
    tally = Objective(divergence, 0.1, Sampler(1.0))(draft, twice(P), jnp.array([[2, 2]]))
    assert tally.weight == pytest.approx(1 + np.exp(-1 / 4))
    assert tally.loss / tally.weight == pytest.approx(0.9 * expected - 0.1 * np.log(0.3), 1e-5)
    assert tally.accepted / tally.judged == pytest.approx(0.6)


def test_a_pass_shows_every_pair_once_in_an_order_of_its_own():
    pairs = [Pair([index] * (1 + index), [index]) for index in range(100)]
    batches = Batches(pairs, 8, 0, None)

    def seen(epoch):
        answers = [batches.at(epoch * len(batches) + step).answers for step in range(len(batches))]
        return [int(id_) for each in answers for id_ in np.array(each.ids)[np.array(each.mask)]]

    assert sorted(seen(0)) == sorted(seen(1)) == list(range(100))
    assert seen(0) != seen(1)
