"""Through XLA with its optimisations on, a tree gives the bits of plain decoding."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

from spec_jax import Parts, Sampler, Settings, Tokens
from spec_jax.core import bitwise, loop
from spec_jax.core.protocols import Proposal
from spec_jax.hardware.backend import KeyValues
from spec_jax.hardware.choice import accelerator_placement
from spec_jax.hardware.xla import XlaBackend
from spec_jax.models.assembly import assemble
from tests import tiny
from tests.hardware.test_accelerator_round import CAUSAL, T5

LENGTH = 40
PROMPTS = Tokens(np.arange(3, 25).reshape(2, 11), np.array([11, 6]))
SAMPLER = Sampler(np.float32([0, 1])).specialized()  # A greedy row, and one that samples.
SETTINGS = Settings(LENGTH, np.array([-1]), SAMPLER, fixed_length=True)


class Oracle(struct.PyTreeNode):
    """A tree that holds the answer's next tokens, each after `decoys` wrong siblings."""

    answer: jax.Array
    gamma: int = struct.field(pytree_node=False)
    decoys: int = struct.field(pytree_node=False)

    def init(self, prompts, target, room):
        return None

    def update(self, state, outcome):
        return None

    def propose(self, state, now):
        levels, ranks = np.divmod(np.arange(self.gamma), self.decoys + 1)
        right = jnp.take_along_axis(self.answer, now.noise.generated[:, None] + levels, 1, "clip")
        tokens = (right + self.decoys - ranks) % now.vocab_size
        parents = jnp.broadcast_to(levels * (self.decoys + 1), tokens.shape)
        no_q = jnp.zeros((len(tokens), 0, now.vocab_size))
        return Proposal(tokens, jnp.full(len(tokens), self.gamma), no_q, parents), None


def decode(parts):
    return jax.jit(loop.decode, static_argnums=3)(parts, PROMPTS, SETTINGS, LENGTH)


@functools.cache
def plain(config, dtype):
    placement = accelerator_placement(dtype, draft=False, mesh=None)
    params = {  # Small queries spread attention over many slots, so that the order of sums shows.
        name: placement.place(name, np.asarray(each) * (0.02 if "query" in name else 1))
        for name, each in tiny.random_tensors(config, 0).items()
    }
    target = assemble(config, placement.backend, params).replace(block_width=16)
    return target, decode(Parts(target))


@pytest.mark.optimized
@pytest.mark.parametrize(
    "config, dtype, nodes, decoys, rounds",
    [
        (T5, "bfloat16", 15, 2, 7),
        (T5, "float32", 31, 2, 4),
        (CAUSAL, "float32", 15, 1, 5),
        (CAUSAL, "bfloat16", 63, 1, 3),  # It is 31 deep, and only 16 of those may be accepted.
    ],
    ids=["t5", "t5 in float32", "rotary in float32", "rotary"],
)
def test_a_tree_gives_the_bits_of_plain_decoding(config, dtype, nodes, decoys, rounds):
    target, wanted = plain(config, dtype)
    output = decode(Parts(target, Oracle(wanted.tokens, nodes, decoys)))
    np.testing.assert_array_equal(output.tokens, wanted.tokens)
    np.testing.assert_array_equal(output.logprobs, wanted.logprobs)
    assert output.rounds.tolist() == [rounds] * 2


@pytest.mark.optimized
def test_a_tree_has_other_bits_if_attention_adds_by_slot(monkeypatch):
    monkeypatch.setattr(bitwise, "_recent_slots", lambda block: None)
    target, wanted = plain.__wrapped__(CAUSAL, "float32")
    output = decode(Parts(target, Oracle(wanted.tokens, 15, 2)))
    np.testing.assert_allclose(output.logprobs, wanted.logprobs, atol=1e-4)
    assert (output.logprobs != wanted.logprobs).any()


@pytest.mark.parametrize("platform", ["cpu", "gpu", "tpu"])
def test_adding_by_recency_is_still_attention(platform, monkeypatch):
    monkeypatch.setattr(XlaBackend, "_platform", platform)
    random = np.random.default_rng(0)
    queries = random.normal(size=(2, 3, 4 * 8)).astype(np.float32)
    cache = KeyValues(*random.normal(size=(2, 2, 2, 12, 8)).astype(np.float32))
    recent = np.array([[[5, 4, 3], [6, 5, 4], [7, 5, 4]], [[0, 11, 11], [1, 0, 11], [2, 0, 11]]])
    mask = (recent[..., None] == np.arange(12)).any(2)
    mask[0, :, :4], mask[..., 11] = True, False
    attend = jax.jit(lambda recent: XlaBackend().attend(queries, cache, mask, None, 0.5, recent))
    np.testing.assert_allclose(attend(recent), attend(None), atol=1e-5)
