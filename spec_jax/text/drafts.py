"""What the name of a draft stands for."""

import dataclasses
import hashlib
import os
from collections.abc import Mapping
from typing import Any

import jax

from spec_jax.checkpoints.checkpoint import Checkpoint, load_model
from spec_jax.checkpoints.formats import is_t5x, locate
from spec_jax.drafters.ngram import NgramGuesser
from spec_jax.drafters.recipe import Recipe, check_exit_layer
from spec_jax.errors import InputError
from spec_jax.hardware.choice import Placement
from spec_jax.hardware.mesh import put
from spec_jax.models.assembly import Config
from spec_jax.text.prompt_files import read_prompts
from spec_jax.text.tokenizer import Tokenizer, find_tokenizer, first_difference

Name = str | os.PathLike[str]

ORDERS = {"unigram": 1, "bigram": 2}


@dataclasses.dataclass(frozen=True)
class Draft:
    """Opened and checked, with no weights read yet."""

    recipe: Recipe  # All but its model.
    checkpoint: Checkpoint | None = None

    @property
    def is_model(self) -> bool:
        return self.checkpoint is not None and not self.recipe.lookup

    def check_target(self, config: Config) -> None:
        if self.recipe.exit_layer is not None:
            check_exit_layer(self.recipe.exit_layer, config.decoder_layers)
        if self.checkpoint and type(self.checkpoint.config) is not type(config):
            raise InputError(
                f"one of the draft {self.checkpoint.name} and the target has an encoder and the "
                'other has none; choose a draft of the same kind, or draft="lookup"'
            )

    def load(self, placement: Placement) -> Recipe:
        recipe: Recipe = jax.tree.map(lambda table: put(table, placement.mesh), self.recipe)
        return recipe.replace(model=self.checkpoint and load_model(self.checkpoint, placement))

    def digest(self) -> str:
        weights = self.checkpoint.digest() if self.checkpoint else ""
        if self.is_model:
            return weights
        tables = b"".join(table.tobytes() for table in jax.tree.leaves(self.recipe))
        rest = f"{weights} {self.recipe.lookup} {self.recipe.exit_layer}"
        return hashlib.sha256(tables + rest.encode()).hexdigest()[:16]


def open_draft(
    name: Name, vocabulary: Tokenizer, architecture: Mapping[str, Any] | None = None
) -> Draft:
    """A model, "lookup", "lookup+MODEL", "layers:N", "unigram:FILE" or "bigram:FILE"."""
    word = name if isinstance(name, str) else ""
    if word.startswith("lookup+"):
        checkpoint = _open_model(word.removeprefix("lookup+"), vocabulary, architecture)
        return Draft(Recipe(lookup=True), checkpoint)
    kind, _, argument = word.partition(":")
    if word != "lookup" and kind not in ("layers", *ORDERS):
        return Draft(Recipe(), _open_model(name, vocabulary, architecture))
    if architecture is not None:
        raise InputError(f"the draft {name} is no model, so it has no draft_architecture")
    if word == "lookup":
        return Draft(Recipe(lookup=True))
    if kind == "layers":
        if not argument.isdecimal():
            raise InputError(
                f'give the number of layers that draft, as in "layers:4", not {name!r}'
            )
        return Draft(Recipe(exit_layer=int(argument)))
    if not argument:
        raise InputError(f'give the text to count, as in "{kind}:answers.txt"')
    # 0 stands before each line, as T5's start token does.
    texts = [[0, *vocabulary.encode(line.target or line.prompt)] for line in read_prompts(argument)]
    size = max(vocabulary.size, *(max(text) + 1 for text in texts))
    return Draft(Recipe(table=NgramGuesser.count(texts, ORDERS[kind], size)))


def own_tokenizer(name: Name) -> Tokenizer | None:
    return None if is_t5x(name) else find_tokenizer(name)


def check_fit(checkpoint: Checkpoint, tokenizer: Tokenizer, snugly: bool) -> None:
    """`snugly` is for when sizes are all there is to compare: models pad by less than 1,024."""
    size = checkpoint.config.vocab_size
    if size < tokenizer.size or (snugly and size >= tokenizer.size + 1024):
        raise InputError(
            f"{checkpoint.name} has a vocabulary of {size} ids, and the tokenizer {tokenizer.name} "
            f"one of {tokenizer.size}; use models and a tokenizer that belong together"
        )


def _open_model(
    name: Name, vocabulary: Tokenizer, architecture: Mapping[str, Any] | None
) -> Checkpoint:
    own = own_tokenizer(name)
    if own is not None and (difference := first_difference(vocabulary, own)):
        raise InputError(
            f"the draft {name} does not share the target's vocabulary ({difference}); "
            'choose a draft with the same tokenizer, or draft="lookup", which needs no model'
        )
    checkpoint = locate(name)().override(architecture)
    checkpoint.check_window()
    check_fit(checkpoint, own or vocabulary, snugly=own is None)
    return checkpoint
