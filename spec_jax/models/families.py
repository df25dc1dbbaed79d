"""The table of model families. docs/families.md shows how to add one."""

import importlib

from spec_jax.models.pretrained import Family

# Each of these modules defines FAMILY.
MODULES = [
    "spec_jax.models.t5",
    "spec_jax.models.gpt2",
    "spec_jax.models.llama",
    "spec_jax.models.bart",
    "spec_jax.models.whisper",
]


def families() -> dict[str, Family]:
    """The family for each `model_type` that loads."""
    listed = [importlib.import_module(name).FAMILY for name in MODULES]
    return {model_type: family for family in listed for model_type in family.defaults}
