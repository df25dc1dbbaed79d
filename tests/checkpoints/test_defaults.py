"""An entry that a config.json leaves out means what it means in transformers."""

import json

import pytest
import transformers

from spec_jax.models.families import families

LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
PARTIAL = [
    *({"model_type": kind} for kind in families()),
    *(
        {"model_type": kind, "num_attention_heads": 64, "decoder_attention_heads": 64}
        for kind in families()
    ),
    {"model_type": "t5", "tie_word_embeddings": None, "num_layers": 3},
    {"model_type": "t5", "feed_forward_proj": "gated-silu"},
    {"model_type": "qwen2", "num_key_value_heads": None, "num_attention_heads": 16},
    {"model_type": "qwen2", "use_sliding_window": True},
    {"model_type": "qwen3", "use_sliding_window": True, "num_hidden_layers": 28},
    {"model_type": "llama", "rope_scaling": LLAMA3, "max_position_embeddings": 999},
    {
        "model_type": "llama",
        "rope_scaling": LLAMA3 | {"original_max_position_embeddings": 50},
        "original_max_position_embeddings": 70,
    },
]


@pytest.mark.parametrize("settings", PARTIAL, ids=str)
def test_a_partial_config_describes_the_model_that_transformers_makes(settings, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(settings))
    theirs = transformers.AutoConfig.from_pretrained(tmp_path)
    whole = theirs.to_dict()
    if "original_max_position_embeddings" in settings:  # It is moved as the model is made.
        theirs.standardize_rope_params()
        whole = theirs.to_dict()
        del whole["original_max_position_embeddings"]
    family = families()[settings["model_type"]]
    from_part, from_whole = (family.layout(family.with_defaults(s), {}) for s in (settings, whole))
    assert from_part._replace(implied={}) == from_whole._replace(implied={})


@pytest.mark.parametrize("kind", families())
def test_the_defaults_are_transformers_own(kind):
    theirs = transformers.AutoConfig.for_model(kind).to_dict()
    theirs |= theirs.get("rope_parameters", {})
    if kind.startswith("qwen"):  # It clears the window unless use_sliding_window is set.
        theirs["sliding_window"] = transformers.AutoConfig.for_model(
            kind, use_sliding_window=True
        ).sliding_window
    ours = families()[kind].defaults[kind]
    assert ours == {key: theirs[key] for key in ours}
