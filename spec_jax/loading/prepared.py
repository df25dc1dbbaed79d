"""`load`: from names to a Decoder."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jax.sharding import Mesh

from spec_jax.checkpoints.checkpoint import Checkpoint, load_model
from spec_jax.checkpoints.formats import is_t5x, locate
from spec_jax.checkpoints.trained import is_trained
from spec_jax.core.loop import Parts
from spec_jax.core.protocols import Drafter, Verifier
from spec_jax.drafters.recipe import Recipe, check_tree_source
from spec_jax.drafters.tree import Tree
from spec_jax.errors import InputError
from spec_jax.hardware import host
from spec_jax.hardware.choice import choose_placement, parse_dtype
from spec_jax.hardware.mesh import MeshOption, check_split, make_mesh
from spec_jax.limits import check_gamma, check_tree
from spec_jax.loading.drafts import Draft, Name, check_fit, open_draft, own_tokenizer
from spec_jax.loading.rules import choose_verifier
from spec_jax.models.linen import LinenModel
from spec_jax.runtime.engine import Engine
from spec_jax.text.decoder import Decoder
from spec_jax.text.prompts import PromptEncoder
from spec_jax.text.tokenizer import Tokenizer, find_tokenizer


def load(
    target: Name,
    draft: Name | Drafter | None = None,
    *,
    tokenizer: Name | Tokenizer | None = None,
    dtype: Any = "auto",
    draft_dtype: Any = "auto",
    gamma: int | str = "auto",
    tree: int | None = None,
    verifier: str = "auto",
    lenience: float | None = None,
    mesh: MeshOption = None,
    kernel: bool = True,
    architecture: Mapping[str, Any] | None = None,
    draft_architecture: Mapping[str, Any] | None = None,
) -> Decoder:
    """Loads a target and, to speed it up, a draft.

    Args:
        target: A hub name, a Hugging Face folder or a T5X checkpoint. Its output is what you get.
        draft: A smaller model with the same tokenizer, a folder from `spec-jax train`, "lookup",
            "lookup+MODEL", "layers:N", "unigram:FILE", "bigram:FILE", a drafter object, or None
            to decode plainly.
        tokenizer: A hub name, folder or file. By default the target's own.
        dtype: How the target's weights are held: "float32", "bfloat16" or "int8". With "auto" a
            CPU keeps their values exactly, and an accelerator uses bfloat16.
        draft_dtype: The same for the draft, whose precision cannot change the output's law.
            With "auto" a CPU uses int8.
        gamma: The draft's steps in a round, or "auto" for as many as are likely to pay.
        tree: Drafts a tree of this many tokens, in place of a chain.
        verifier: The rule for sampling: "token", "block" or "coupled". "auto" is "token" for a
            chain and "coupled" for a tree.
        lenience: LOSSY. Below 1, guesses stand that the target would not have made.
        mesh: Devices to use: a number to split the target over, or sizes for "data" and "model".
        kernel: False keeps a CPU to plain XLA.
        architecture: Fields of the model's configuration that its tensors cannot tell.
        draft_architecture: The same for the draft.
    """
    return prepare(**locals()).load()


@dataclasses.dataclass(frozen=True)
class Prepared:
    """`load` up to the reading of weights, so that prompts can be checked before that wait."""

    target: Checkpoint
    draft: Draft | Drafter | None
    encoder: PromptEncoder
    dtype: Any
    draft_dtype: Any
    gamma: int | str
    tree: int | None
    verifier: Verifier
    mesh: Mesh | None
    kernel: bool

    def load(self) -> Decoder:
        engine = self.engine(self.load_target(), self.load_draft())
        return Decoder(engine, self.encoder, self.target.end_tokens)

    def load_target(self) -> LinenModel:
        host.keep_compilations()
        placement = choose_placement(self.dtype, kernel=self.kernel, mesh=self.mesh)
        return load_model(self.target, placement)

    def load_draft(self) -> Recipe | Drafter | None:
        if not isinstance(self.draft, Draft):
            return self.draft
        return self.draft.load(
            choose_placement(self.draft_dtype, kernel=self.kernel, draft=True, mesh=self.mesh)
        )

    def engine(self, target: LinenModel, draft: Recipe | Drafter | None) -> Engine:
        if draft is None:
            return Engine(Parts(target), self.mesh)
        drafter = (
            draft.drafter(target, self.gamma, self.tree) if isinstance(draft, Recipe) else draft
        )
        return Engine(Parts(target, drafter, self.verifier), self.mesh)


def prepare(
    target: Name,
    draft: Name | Drafter | None = None,
    *,
    tokenizer: Name | Tokenizer | None = None,
    dtype: Any = "auto",
    draft_dtype: Any = "auto",
    gamma: int | str = "auto",
    tree: int | None = None,
    verifier: str = "auto",
    lenience: float | None = None,
    mesh: MeshOption = None,
    kernel: bool = True,
    architecture: Mapping[str, Any] | None = None,
    draft_architecture: Mapping[str, Any] | None = None,
) -> Prepared:
    """Checks `load`'s arguments. What small files can settle comes before gigabytes are fetched."""
    check_gamma(gamma)
    check_tree(tree)
    if draft is None and lenience is not None:
        raise InputError("the lossy lenience applies to a draft's guesses, and there is no draft")
    rule = choose_verifier(verifier, lenience, tree is not None or isinstance(draft, Tree))
    for each in (dtype, draft_dtype):
        parse_dtype(each)
    if isinstance(draft, Drafter) and (gamma, draft_dtype) != ("auto", "auto"):
        raise InputError("a drafter object has its own gamma and dtype; leave those arguments out")
    devices = make_mesh(mesh)

    if isinstance(target, str | os.PathLike) and is_trained(target):
        raise InputError(f"{target} is a trained draft; give it as the draft, beside its target")
    open_target = locate(target)
    vocabulary = _choose_tokenizer(target, tokenizer)
    small: Draft | Drafter | None
    if draft is None or isinstance(draft, Drafter):
        small = draft
    else:
        small = open_draft(draft, vocabulary, draft_architecture)
    if tree is not None:
        check_tree_source(isinstance(small, Draft) and small.can_branch)

    large = open_target().override(architecture)
    large.check_window()
    check_fit(large, vocabulary, snugly=tokenizer is not None)
    if isinstance(small, Draft):
        small.check_target(large)
    if devices is not None:
        check_split(devices.shape["model"], large.name, large.config.split_sizes)
    template = _template_source(target, tokenizer)
    encoder = PromptEncoder(
        vocabulary, large.config.vocab_size, large.config.context_length, template
    )
    return Prepared(large, small, encoder, dtype, draft_dtype, gamma, tree, rule, devices, kernel)


def _choose_tokenizer(target: Name, tokenizer: Name | Tokenizer | None) -> Tokenizer:
    if isinstance(tokenizer, Tokenizer):
        return tokenizer
    found = own_tokenizer(target) if tokenizer is None else find_tokenizer(tokenizer)
    if found is None:
        raise InputError(
            f"{tokenizer or target} has neither tokenizer.json nor spiece.model; say where the "
            "tokenizer is with `tokenizer` (for T5's usual one, google-t5/t5-small)"
        )
    return found


def _template_source(target: Name, tokenizer: Name | Tokenizer | None) -> str | None:
    """A chat template lies beside its tokenizer."""
    whole = isinstance(tokenizer, str | os.PathLike) and not Path(tokenizer).expanduser().is_file()
    source = tokenizer if whole else target
    return None if is_t5x(source) else str(source)
