"""A model's shape from its name, with no weights."""

from spec_jax.checkpoints.formats import is_t5x, locate
from spec_jax.checkpoints.huggingface import read_config
from spec_jax.checkpoints.repository import Repository
from spec_jax.cli.gin_files import read_gin
from spec_jax.cli.path import SHIPPED
from spec_jax.errors import InputError
from spec_jax.models.config import Config
from spec_jax.models.t5 import T5Config


def find_config(name: str) -> Config:
    """`name` is a file in gin/models (where "xxl" is short for "t5_1_1_xxl"), or a model."""
    sizes = {path.stem: path for path in sorted((SHIPPED / "gin/models").glob("*.gin"))}
    for size in (name, f"t5_1_1_{name}", f"t5_1_0_{name}"):
        if size in sizes:
            return T5Config(**read_gin(["load"], [str(sizes[size])])["load"]["architecture"])
    if is_t5x(name):
        return locate(name)().config
    try:
        return read_config(Repository(name, main_files=["config.json"]))
    except InputError as error:
        raise InputError(f"{error}. The built-in sizes are {', '.join(sizes)}") from error
