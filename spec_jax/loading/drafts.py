"""What the name of a draft stands for."""

import dataclasses
import hashlib
import os
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from spec_jax.checkpoints.checkpoint import Checkpoint, load_model
from spec_jax.checkpoints.formats import ModelFiles, locate
from spec_jax.checkpoints.trained import TrainedDraft, is_trained
from spec_jax.data.prompt_files import read_prompts
from spec_jax.drafters.guess_source import GuessSource, check_exit_layer
from spec_jax.drafters.ngram import NgramGuesser
from spec_jax.errors import InputError, locating
from spec_jax.hardware.backend import Storage
from spec_jax.hardware.choice import Placement
from spec_jax.hardware.mesh import put
from spec_jax.loading.options import Name
from spec_jax.models.assembly import check_same_kind
from spec_jax.models.config import Config
from spec_jax.models.head_config import HeadConfig
from spec_jax.models.sizes import placed_bytes, step_matrices
from spec_jax.text.prompts import check_text
from spec_jax.text.tokenizer import Tokenizer, first_difference
from spec_jax.text.tokenizer_files import find_tokenizer

ORDERS = {"unigram": 1, "bigram": 2}


@dataclasses.dataclass(frozen=True)
class Draft:
    """Opened and checked, with no weights read yet."""

    guesses: GuessSource  # All but its model or head.
    checkpoint: Checkpoint | None = None
    head: TrainedDraft | None = None
    is_self: bool = False  # The target's own weights, rounded.

    @property
    def can_branch(self) -> bool:
        return (self.checkpoint or self.head) is not None and not self.guesses.lookup

    def check_target(self, target: Checkpoint) -> None:
        if self.guesses.exit_layer is not None:
            check_exit_layer(self.guesses.exit_layer, target.config.decoder_layers)
        if self.checkpoint:
            check_same_kind(self.checkpoint.config, target.config)
        if self.head:
            self.head.check_made_for(target)

    def sharing_encoder(self, target: Checkpoint) -> "Draft":
        """Without its audio encoder, if that is the target's, as in a distilled Whisper."""
        own = self.checkpoint
        if own is None or not own.config.takes_audio:
            return self
        bare: Any = {"encoder_layers": 0}
        configs = [(c.config, dataclasses.replace(c.config, **bare)) for c in (own, target)]
        ours, theirs = (
            {n: s for n, s in whole.parameter_shapes().items() if n not in rest.parameter_shapes()}
            for whole, rest in configs
        )
        if ours != theirs or not all(np.array_equal(own.read(n), target.read(n)) for n in ours):
            return self
        return dataclasses.replace(self, checkpoint=dataclasses.replace(own, config=configs[0][1]))

    def bytes_in(self, storage: Storage, target: Config) -> int:
        """The most memory that it will take."""
        shapes = (
            source.config.parameter_shapes() if (source := self.checkpoint or self.head) else {}
        )
        if self.is_self:
            whole = target.parameter_shapes()
            shapes = {name: whole[name] for name in step_matrices(target)}
        tables = sum(table.nbytes for table in jax.tree.leaves(self.guesses))
        return int(tables + sum(placed_bytes(*each, storage) for each in shapes.items()))

    def load(self, placement: Placement) -> GuessSource:
        guesses: GuessSource = jax.tree.map(lambda table: put(table, placement.mesh), self.guesses)
        return guesses.replace(
            model=self.checkpoint and load_model(self.checkpoint, placement),
            head=self.head and self.head.load_head(placement),
        )

    def digest(self, recorded: str | None = None) -> str:
        """`recorded` is as for `Checkpoint.digest`."""
        current = self._digest()
        if recorded in (None, current) or self.checkpoint is None:
            return current
        merged = dataclasses.replace(self.checkpoint, read_unmerged=None)
        earlier = dataclasses.replace(self, checkpoint=merged)._digest()
        return earlier if earlier == recorded else current

    def _digest(self) -> str:
        weights = source.digest() if (source := self.checkpoint or self.head) else ""
        tables = b"".join(table.tobytes() for table in jax.tree.leaves(self.guesses))
        rest = f"{weights} {self.guesses.lookup} {self.guesses.exit_layer}" + " self" * self.is_self
        return hashlib.sha256(tables + rest.encode()).hexdigest()[:16]


def open_draft(
    name: Name,
    vocabulary: Tokenizer,
    architecture: Mapping[str, Any] | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
) -> Draft:
    """What `load` takes as `draft`, other than a Drafter.

    The last three arguments are for a model, as in `load`.
    """
    choices = architecture, revision, subfolder
    word = name if isinstance(name, str) else ""
    if word in ("auto", "lookup+auto"):  # `load` has chosen before it comes here.
        raise InputError(f'only `load` can choose the draft "{word}"; here, name one')
    if word == "lookup+self":
        raise InputError('"self" is so seldom wrong that copies would add nothing; use it alone')
    if word.startswith("lookup+"):
        draft = _open_weights(word.removeprefix("lookup+"), vocabulary, *choices)
        return dataclasses.replace(draft, guesses=GuessSource(lookup=True))
    kind, _, argument = word.partition(":")
    if weights_name(word) is not None:
        return _open_weights(name, vocabulary, *choices)
    if choices != (None, None, None):
        raise InputError(
            f"the draft {name} is no model, so it has no draft_architecture, revision or subfolder"
        )
    if word == "lookup":
        return Draft(GuessSource(lookup=True))
    if word == "self":
        return Draft(GuessSource(), is_self=True)
    if kind == "layers":
        if not argument.isdecimal():
            raise InputError(
                f'give the number of layers that draft, as in "layers:4", not {name!r}'
            )
        return Draft(GuessSource(exit_layer=int(argument)))
    if not argument:
        raise InputError(f'give the text to count, as in "{kind}:answers.txt"')
    texts = []
    for record in read_prompts(argument):
        with locating(record.place(argument)):
            check_text(text := record.target or record.prompt)
        texts.append([0, *vocabulary.encode(text)])  # 0 stands before it, as T5's start token does.
    size = max(vocabulary.size, *(max(text) + 1 for text in texts))
    return Draft(GuessSource(table=NgramGuesser.count(texts, ORDERS[kind], size)))


def weights_name(draft: object) -> str | None:
    """The name of the model or head that a `draft` of `load` opens. None if it opens neither."""
    if not isinstance(draft, str):
        return str(draft) if isinstance(draft, os.PathLike) else None
    name = draft.removeprefix("lookup+")
    is_word = name in ("lookup", "self") or name.partition(":")[0] in ("layers", *ORDERS)
    return None if is_word else name


def own_tokenizer(model: ModelFiles) -> Tokenizer | None:
    found = (find_tokenizer(each, model.model_type) for each in model.repositories)
    return next(filter(None, found), None)


def check_fit(checkpoint: Checkpoint, tokenizer: Tokenizer, match_size: bool) -> None:
    """Refuses a model whose vocabulary is too small for the tokenizer.

    Args:
        checkpoint: The model.
        tokenizer: The tokenizer that will be used with it.
        match_size: Also refuse a vocabulary that is larger by 1,024 ids or more, since no model
            pads by so many. This is for a tokenizer that did not come with the model.
    """
    size = checkpoint.config.vocab_size
    needed = getattr(tokenizer, "size_without_added", tokenizer.size)
    if size < needed or (match_size and size >= tokenizer.size + 1024):
        raise InputError(
            f"{checkpoint.name} has a vocabulary of {size} ids, and the tokenizer {tokenizer.name} "
            f"one of {tokenizer.size}; use models and a tokenizer that belong together"
        )


def _open_weights(
    name: Name,
    tokenizer: Tokenizer,
    architecture: Mapping[str, Any] | None,
    revision: str | None,
    subfolder: str | None,
) -> Draft:
    if not (isinstance(name, str | os.PathLike) and is_trained(name)):
        own = own_tokenizer(model := locate(name, revision, subfolder))
        pieces = own.vocabulary() if own else {}
        added = _added_token(pieces, tokenizer.vocabulary())
        _check_vocabulary(
            name, {i: p for i, p in pieces.items() if added is None or i < added}, tokenizer
        )
        checkpoint = model.open().override(architecture)
        checkpoint.check_window()
        check_fit(checkpoint, own or tokenizer, match_size=own is None)
        return Draft(GuessSource(), checkpoint if added is None else _with_token(checkpoint, added))
    if (architecture, revision, subfolder) != (None, None, None):
        raise InputError(
            f"the trained draft {name} records its own architecture, and has no revision or "
            "subfolder; leave those arguments out"
        )
    trained = TrainedDraft(name)
    _check_vocabulary(name, trained.vocabulary, tokenizer)
    if isinstance(trained.config, HeadConfig):
        return Draft(GuessSource(), head=trained)
    return Draft(GuessSource(), Checkpoint(trained.name, trained.config, (), trained.read))


def _added_token(drafts: Mapping[int, str], targets: Mapping[int, str]) -> int | None:
    """The id at which the target has one more special token, as Whisper large-v3 has a language."""
    first = min(
        (id_ for id_ in drafts if targets.get(id_, drafts[id_]) != drafts[id_]), default=None
    )
    if (
        first is None
        or not drafts[first].startswith("<|")
        or drafts[first] != targets.get(first + 1)
    ):
        return None
    return first


def _with_token(checkpoint: Checkpoint, id_: int) -> Checkpoint:
    """With that token, whose weights are zeros, so that the later ids are the target's."""
    config = dataclasses.replace(checkpoint.config, vocab_size=checkpoint.config.vocab_size + 1)
    before, after = checkpoint.config.parameter_shapes(), config.parameter_shapes()

    def read(name: str) -> np.ndarray:
        axes = np.flatnonzero(np.subtract(after[name], before[name]))
        tensor = checkpoint.read_checked(name)
        return np.insert(tensor, id_, 0, axes[0]) if len(axes) else tensor

    return dataclasses.replace(checkpoint, config=config, read=read)


def _check_vocabulary(name: Name, pieces: Mapping[int, str], tokenizer: Tokenizer) -> None:
    if difference := first_difference(pieces, tokenizer):
        raise InputError(
            f"the draft {name} does not share the target's vocabulary ({difference}); "
            'choose a draft with the same tokenizer, or draft="lookup", which needs no model'
        )
