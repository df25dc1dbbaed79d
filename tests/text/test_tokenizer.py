import huggingface_hub
import pytest
import transformers

from spec_jax.text.tokenizer import find_tokenizer
from tests.conftest import FLAN_SMALL, PROMPTS, T5_SMALL

TEXTS = [
    *PROMPTS,
    "The <extra_id_0> walks in <extra_id_1> park<extra_id_99>.",
    "  spaces   and\ttabs\nand lines  ",
    "Größe, naïve ﬁsh, ½ and 東京 🙂",
    "an end </s> in the middle , isn 't it ?",
]


@pytest.mark.parametrize("file", ["tokenizer.json", "spiece.model"])
@pytest.mark.parametrize("name", [T5_SMALL, FLAN_SMALL])
def test_ids_and_text_equal_transformers(name, file):
    reference = transformers.AutoTokenizer.from_pretrained(name, clean_up_tokenization_spaces=False)
    ours = find_tokenizer(huggingface_hub.hf_hub_download(name, file))
    for text in TEXTS:
        ids = reference(text).input_ids
        assert ours.encode(text) == ids
        assert ours.decode(ids) == reference.decode(ids, skip_special_tokens=True)
    assert ours.decode([629, 32110]) == "house"  # 32,110 only pads the model's vocabulary.
