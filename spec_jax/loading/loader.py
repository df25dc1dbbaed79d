"""`load`: from names to a Decoder."""

import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.sharding import Mesh

from spec_jax.checkpoints import converted, offloading
from spec_jax.checkpoints.checkpoint import Checkpoint, load_model, load_parameters, usual_storage
from spec_jax.checkpoints.formats import ModelFiles, locate
from spec_jax.checkpoints.repository import Commits
from spec_jax.checkpoints.trained import is_trained
from spec_jax.core.loop import Parts
from spec_jax.core.protocols import Drafter, Verifier
from spec_jax.drafters.guess_source import GuessSource, check_tree_source
from spec_jax.drafters.tree import Tree
from spec_jax.errors import InputError
from spec_jax.hardware import host
from spec_jax.hardware.backend import STORAGE_BYTES
from spec_jax.hardware.choice import Placement, choose_placement, choose_traits, parse_dtype
from spec_jax.hardware.costs import Rates
from spec_jax.hardware.memory import check_device_memory
from spec_jax.hardware.mesh import check_split, from_first_process, make_mesh
from spec_jax.hardware.rates import measured_rates
from spec_jax.hardware.traits import Traits
from spec_jax.loading.drafts import Draft, check_fit, open_draft, own_tokenizer
from spec_jax.loading.options import LoadOptions, Name, taking_fields_of
from spec_jax.loading.own_models import is_model, load_own_target, with_own_drafter
from spec_jax.loading.rules import choose_verifier
from spec_jax.loading.siblings import smaller_sibling
from spec_jax.models.linen import LinenModel
from spec_jax.models.sizes import any_offloaded, bytes_of, step_matrices
from spec_jax.runtime.engine import Engine
from spec_jax.runtime.memory_plan import prefix_cache_bytes
from spec_jax.runtime.prefix_cache import PrefixCache
from spec_jax.runtime.shapes import bucket
from spec_jax.speech.decoder import SpeechDecoder
from spec_jax.speech.vocabulary import PROMPT_MARKS, Vocabulary
from spec_jax.text.decoder import Decoder
from spec_jax.text.options import Options
from spec_jax.text.presets import passed_over, resolve_options
from spec_jax.text.prompts import PromptEncoder
from spec_jax.text.request_builder import RequestBuilder
from spec_jax.text.tokenizer import Tokenizer, fingerprint
from spec_jax.text.tokenizer_files import find_tokenizer

log = logging.getLogger(__name__)


@taking_fields_of(LoadOptions)
def load(options: LoadOptions) -> Decoder:
    """Loads a target and, to speed it up, a draft."""
    if not is_model(options.target):
        return Loader.of(options).load()
    if options.has_auto_draft:
        _announce("lookup, since a model object has no known sibling")
        options = dataclasses.replace(options, draft="lookup")
    return load_own_target(options)


@taking_fields_of(LoadOptions)
def prepare(options: LoadOptions) -> "Loader":
    """Checks `load`'s arguments, and reads no weights."""
    return Loader.of(options)


@dataclasses.dataclass(frozen=True)
class Loader:
    """Models that have been found and checked, and whose weights `load` will read.

    Commands check their prompts and options against it, so that a mistake shows before that wait.
    """

    options: LoadOptions
    target: Checkpoint
    draft: Draft | Drafter | None
    encoder: PromptEncoder
    verifier: Verifier
    mesh: Mesh | None
    commits: Mapping[str, str] = dataclasses.field(default_factory=dict)  # `Commits.known`.
    rates: Rates | None = None  # A stored run's. Otherwise this machine's own are used.
    adjust_drafter: Callable[[LinenModel, Drafter], Drafter] | None = None  # For a stored run too.

    @classmethod
    def of(cls, options: LoadOptions, commits: Commits | None = None) -> "Loader":
        """`commits` are those of a stored run. Without them, a hub name means its newest."""
        commits = commits or Commits()
        with commits.in_use():
            return dataclasses.replace(cls._open(options, commits), commits=commits.known)

    @classmethod
    def _open(cls, options: LoadOptions, commits: Commits) -> "Loader":
        """What small files can settle comes before gigabytes are fetched."""
        host.refuse_forked_process()
        options = with_own_drafter(options)
        target, draft = options.target, options.draft
        for_tree = options.tree is not None or isinstance(draft, Tree)
        rule = choose_verifier(options.verifier, options.lenience, for_tree)
        for dtype in (options.dtype, options.draft_dtype):
            parse_dtype(dtype)
        if isinstance(draft, Drafter) and (options.gamma, options.draft_dtype) != ("auto", "auto"):
            raise InputError(
                "a drafter object has its own gamma and dtype; leave those arguments out"
            )
        mesh = make_mesh(options.mesh)
        if options.memory_limit is not None and not choose_traits(options.kernel, mesh).offloads_to:
            raise InputError("on a CPU, memory_limit needs the kernel, which reads the disk")

        if isinstance(target, str | os.PathLike) and is_trained(target):
            raise InputError(
                f"{target} is a trained draft; give it as the draft, beside its target"
            )
        located = locate(target, options.revision, options.subfolder)
        vocabulary = _choose_tokenizer(target, located, options.tokenizer)
        small: Any = draft
        if options.has_auto_draft:
            chosen, small = _open_auto_draft(str(draft), located, vocabulary, commits)
            options = dataclasses.replace(options, draft=chosen)
        elif not isinstance(draft, Drafter | None):
            place = options.draft_revision, options.draft_subfolder
            small = open_draft(small, vocabulary, options.draft_architecture, *place)
        if options.tree is not None:
            check_tree_source(isinstance(small, Draft) and small.can_branch)

        large = located.open().override(options.architecture)
        large.check_window()
        check_fit(large, vocabulary, match_size=options.tokenizer is not None)
        if isinstance(small, Draft):
            small.check_target(large)
            small = small.sharing_encoder(large)
        if mesh is not None:
            check_split(mesh.shape["model"], large.name, large.config.split_sizes)
        encoder = PromptEncoder.of(vocabulary, large.config)
        return cls(options, large, small, encoder, rule, mesh)._checked_sizes()

    def placed(self, **changes: Any) -> "Loader":
        """The same models with another `dtype`, `kernel`, `bitwise` or `prefix_cache`."""
        return dataclasses.replace(self, options=dataclasses.replace(self.options, **changes))

    def hashing(self) -> "Loader":
        """One that hashes the weights as it loads them, for `fingerprints`."""
        draft = self.draft
        if isinstance(draft, Draft) and draft.checkpoint:
            draft = dataclasses.replace(draft, checkpoint=draft.checkpoint.hashing())
        return dataclasses.replace(self, target=self.target.hashing(), draft=draft)

    def fingerprints(self, recorded: Mapping[str, Any] | None = None) -> dict[str, str | None]:
        """What a stored run knows its models by. A draft that is no model has only its digest.

        `recorded` are those that the run holds, for `Checkpoint.fingerprint`.
        """
        small = self.draft.checkpoint if isinstance(self.draft, Draft) else None
        recorded = recorded or {}
        return {
            "target": self.target.fingerprint(recorded.get("target")),
            "draft": small.fingerprint(recorded.get("draft")) if small else None,
            "tokenizer": fingerprint(self.encoder.tokenizer),
        }

    def options_of(self, keywords: Mapping[str, Any]) -> Options:
        """A command's options from `generate`'s keywords and the checkpoint's own settings.

        It refuses now what `generate` would refuse once the weights had been read.
        """
        options = resolve_options(keywords, self.target.presets)
        RequestBuilder(self.encoder, options, self.target.end_tokens)
        options.check_lossless(self.verifier.lossy)
        if unused := passed_over(keywords, self.target.presets):
            listed = ", ".join(f"{key}={value!r:.40}" for key, value in unused.items())
            log.warning("The checkpoint's %s apply only with generation_config.", listed)
        return options

    def load(self) -> Decoder:
        draft = self.load_draft()  # First, so that its temporaries are not held beside the target.
        return self.decoder(self.engine(self.load_target(), draft))

    def load_target(self) -> LinenModel:
        if jax.process_count() > 1:
            host.keep_compilations()
        converted.remove_leftovers()
        placement, limit = self._target_placement, self.options.limit_bytes
        if limit is None:
            return load_model(self.target, placement)
        return offloading.load_within(self.target, placement, limit - self._draft_bytes())

    def load_draft(self) -> GuessSource | Drafter | None:
        if not isinstance(self.draft, Draft):
            return self.draft
        if not self.draft.is_self:
            return self.draft.load(self._draft_placement)
        if self._traits.on_host or self.mesh is None:
            check_device_memory(self._draft_bytes(), 'draft="self"', "use a smaller draft")
        # It runs in the target's cache, so it is laid out and split as the target is.
        placement = dataclasses.replace(
            self._target_placement, storage=self._draft_placement.storage
        )
        names = step_matrices(self.target.config)
        return GuessSource(rounded=load_parameters(self.target, names, placement.place))

    def engine(self, target: LinenModel, draft: GuessSource | Drafter | None) -> Engine:
        rates = self.rates
        if draft is not None:
            own = rates or measured_rates(target.module.backend, any_offloaded(target))
            # Processes that share a mesh must compile the same programs, and so decide alike.
            rates = Rates(*from_first_process(lambda: own, self.mesh))
        if isinstance(draft, GuessSource):
            draft = draft.drafter(target, self.options.gamma, self.options.tree, rates)
            draft = self.adjust_drafter(target, draft) if self.adjust_drafter else draft
        parts = Parts(target) if draft is None else Parts(target, draft, self.verifier)
        settings: dict[str, Any] = {"bitwise": self.options.bitwise, "rates": rates}
        if not self.target.config.takes_audio:
            return Engine(
                parts, self.mesh, prefix_cache=self._prefix_cache(bytes_of(parts)), **settings
            )
        vocabulary = Vocabulary(self.encoder, self.target.presets)
        # A window's prompt grows with the text before it. One width for all saves compilations.
        width = bucket(vocabulary.most_earlier + PROMPT_MARKS)
        return Engine(parts, self.mesh, width, **settings)

    def _prefix_cache(self, weight_bytes: int) -> PrefixCache | None:
        size, is_whole = self.options.cache_bytes, self.options.memory_limit is None
        if size is None and is_whole:
            size = prefix_cache_bytes(weight_bytes)
        return PrefixCache(size, self.target.config.has_encoder, self._traits) if size else None

    def decoder(self, engine: Engine) -> Any:
        """A `Decoder` or, for Whisper, a `SpeechDecoder`. Only the checkpoint tells which."""
        kind = SpeechDecoder if self.target.config.takes_audio else Decoder
        return kind(engine, self.encoder, self.target.end_tokens, self.target.presets)

    @functools.cached_property
    def _target_placement(self) -> Placement:
        return choose_placement(self.options.dtype, kernel=self.options.kernel, mesh=self.mesh)

    @property
    def _traits(self) -> Traits:
        return self._target_placement.backend.traits

    @functools.cached_property
    def _draft_placement(self) -> Placement:
        dtype, kernel = self.options.draft_dtype, self.options.kernel
        return choose_placement(dtype, kernel=kernel, draft=True, mesh=self.mesh)

    def _draft_bytes(self) -> int:
        if not isinstance(self.draft, Draft):
            return bytes_of(self.draft)
        return self.draft.bytes_in(self._draft_placement.storage or "float32", self.target.config)

    def _checked_sizes(self) -> "Loader":
        """Refuses a `memory_limit` that is too small, and drops a self draft that cannot pay."""
        loader = self
        if isinstance(self.draft, Draft) and self.draft.is_self and (why := self._why_no_gain()):
            log.warning('draft="self" cannot pay here, since %s. Decoding without a draft.', why)
            loader = dataclasses.replace(self, draft=None)
        if (limit := self.options.limit_bytes) is not None:
            estimate = offloading.estimate(self.target, self._target_placement)
            estimate.check(self.target.name, limit, loader._draft_bytes())
        return loader

    def _why_no_gain(self) -> str | None:
        """For a self draft, whose step is quicker only if it has fewer bytes to read."""
        if not self._traits.fast_int8:
            return "a CPU reads int8 quickly only through the kernel"
        own = usual_storage(self.target, self._target_placement)
        rounded = self._draft_placement.storage or own
        if STORAGE_BYTES[rounded] < STORAGE_BYTES[own]:
            return None
        return f"its weights would be {rounded}, and the target's are {own}"


def _open_auto_draft(
    word: str, target: ModelFiles, tokenizer: Tokenizer, commits: Commits
) -> tuple[str, Draft]:
    """What "auto" or "lookup+auto" stands for, by its name and opened.

    The choice can depend on the network, so it is kept among the `commits`, for a stored run.
    """
    # A run may be started again with another target, which the recorded draft does not fit.
    key = f"draft={word}@{fingerprint(tokenizer)[:16]}"
    if name := commits.known.get(key):
        _announce(f"{name}, as when the run began")
        return name, open_draft(name, tokenizer)
    if (sibling := smaller_sibling(target, tokenizer)) is None:
        _announce("lookup, since no smaller sibling of the target is known")
    else:
        try:
            draft = open_draft(name := word.removesuffix("auto") + sibling, tokenizer)
        except InputError as error:
            if jax.process_count() > 1:  # The others may have fetched it, and all must run alike.
                raise
            log.warning('draft="auto" is lookup, since %s cannot be used: %s', sibling, error)
        else:
            _announce(f"{name}, the target's smaller sibling")
            commits.known[key] = name
            return name, draft
    commits.known[key] = "lookup"
    return "lookup", open_draft("lookup", tokenizer)


def _announce(choice: str) -> None:
    # A program that has not set up logging shows only warnings, and its user should see this too.
    log.log(logging.INFO if log.hasHandlers() else logging.WARNING, 'draft="auto" is %s.', choice)


def _choose_tokenizer(target: Name, model: ModelFiles, tokenizer: Any) -> Tokenizer:
    found = (
        own_tokenizer(model) if tokenizer is None else find_tokenizer(tokenizer, model.model_type)
    )
    if found is None:
        for repository in model.repositories if tokenizer is None else ():
            repository.check_reached("its tokenizer")
        raise InputError(
            f"{tokenizer or target} has no tokenizer.json or SentencePiece model; say where the "
            "tokenizer is with `tokenizer` (for T5's usual one, google-t5/t5-small)"
        )
    return found
