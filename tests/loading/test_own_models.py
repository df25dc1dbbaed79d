import jax
import pytest
from flax import struct

import spec_jax
from spec_jax import InputError, ModelGuesser, Prefill, Scores
from tests.conftest import T5_SMALL


class Counter(struct.PyTreeNode):
    """Each token is followed by the one `step` below it, and so at last by T5's end token, 1."""

    step: int
    vocab_size = 32128

    def prefill(self, prompts, room):
        return Prefill(prompts, None, context_length=12)

    def score(self, cache, block):
        return Scores(jax.nn.one_hot(block.tokens - self.step, self.vocab_size), cache)


@pytest.mark.parametrize(("draft", "accepted"), [(Counter(1), 4), ("lookup", 0)], ids=str)
def test_model_objects_as_target_and_draft(draft, accepted):
    decoder = spec_jax.load(Counter(1), draft, tokenizer=T5_SMALL)
    (result,) = decoder.generate([[9, 6]])
    assert (result.tokens, result.finish_reason) == ([5, 4, 3, 2, 1], "stop")
    assert result.stats.accepted == accepted
    with pytest.raises(InputError, match="context of 12"):
        decoder.generate([[9] * 12])


def test_a_model_object_drafts_for_a_checkpoint(tiny, t5x_models, tiny_spiece):
    own = tiny.engine.parts.target
    decoder = spec_jax.load(t5x_models / "v1_1-legacy", own, tokenizer=tiny_spiece, gamma=3)
    stats = decoder.generate("The ferry", max_new_tokens=8, min_new_tokens=8).stats
    assert (stats.rounds, stats.accepted) == (2, 6)
    assert spec_jax.load(own, tokenizer=tiny_spiece).encoder.has_encoder


class Translator(Counter):
    """As if it had an encoder: its output continues a start token, which is the prompt's first."""

    def prefill(self, prompts, room):
        return Prefill(prompts._replace(lengths=prompts.lengths * 0 + 1), None, context_length=4)


def test_a_model_object_with_an_encoder_may_limit_its_output_and_not_its_prompt():
    decoder = spec_jax.load(Translator(1), tokenizer=T5_SMALL)
    (result,) = decoder.generate([[9] * 12])
    assert (result.tokens, result.finish_reason) == ([8, 7, 6], "length")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"target": Counter(1)}, "needs `tokenizer`"),
        ({"target": Counter(1), "tokenizer": T5_SMALL, "dtype": "int8"}, "leave dtype out"),
        ({"target": Counter(1), "tokenizer": T5_SMALL, "draft": T5_SMALL}, "a model object or"),
        ({"target": T5_SMALL, "draft": ModelGuesser(Counter(1))}, r"Chain\(guesser"),
        ({"target": T5_SMALL, "torch_dtype": "bfloat16"}, "use dtype"),
    ],
)
def test_mistakes_get_a_remedy(arguments, message):
    with pytest.raises(InputError, match=message):
        spec_jax.load(**arguments)
