"""usage: spec-jax path gin/t5x_plugin.gin

Prints where a gin file that ships with spec_jax is, for programs such as T5X that need its path.
"""

from pathlib import Path

from absl import flags

from spec_jax.errors import InputError

PACKAGE = Path(__file__).resolve().parent.parent
# A wheel has gin/ and configs/ inside the package; a checkout has them beside it.
SHIPPED = PACKAGE if (PACKAGE / "gin").is_dir() else PACKAGE.parent


def define_flags(values: flags.FlagValues) -> None:
    pass


def run(values: flags.FlagValues, words: list[str]) -> None:
    if len(words) != 1 or not (SHIPPED / words[0]).exists():
        raise InputError(f"name one file or folder under gin/ or configs/ in {SHIPPED}")
    print(SHIPPED / words[0])
