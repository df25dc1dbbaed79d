"""Checkpoints in the format of Hugging Face's transformers."""

import dataclasses
from typing import Any

from spec_jax.checkpoints.checkpoint import Checkpoint, Presets
from spec_jax.checkpoints.lora import Adapter, find_adapter
from spec_jax.checkpoints.repository import Repository
from spec_jax.checkpoints.weight_files import open_weights
from spec_jax.errors import InputError, locating
from spec_jax.models.config import Config
from spec_jax.models.families import families
from spec_jax.models.pretrained import OUTPUT, CheckpointLayout, Tensors, differ, start_token
from spec_jax.models.sizes import EMBEDDING

UNSUPPORTED = ("pruned_heads", "attention_chunk_size")
# Before generation_config.json, these were kept in config.json.
GENERATION_KEYS = (
    *("max_length", "min_length", "do_sample", "early_stopping", "num_beams", "num_beam_groups"),
    *("diversity_penalty", "temperature", "top_k", "top_p", "typical_p", "repetition_penalty"),
    *("length_penalty", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "bad_words_ids"),
    *("num_return_sequences", "forced_bos_token_id", "forced_eos_token_id", "suppress_tokens"),
    *("begin_suppress_tokens", "remove_invalid_values", "exponential_decay_length_penalty"),
    *("max_new_tokens", "min_new_tokens", "sequence_bias", "renormalize_logits"),
    "forced_decoder_ids",
)


class HuggingFaceModel:
    """A model's small files, which are read and checked before any weights are fetched."""

    def __init__(self, repository: Repository) -> None:
        self.repository, self.adapter = repository, find_adapter(repository)
        # Weights beside an adapter may have it merged in already, so they are never its base.
        self.base = repository if self.adapter is None else self.adapter.base()
        self.settings = _read_settings(self.base)
        self._family = families()[self.settings["model_type"]]
        self._generation = repository.read_json("generation_config.json")
        if self._generation is None:
            self._generation = self.base.read_json("generation_config.json")
        self.config = self._layout({}).config  # Taken at its word, with no tensors to look at.

    def open(self) -> Checkpoint:
        tensors, unmerged = open_weights(self.base), None
        if OUTPUT in tensors:  # Flax has this name for it in every family.
            tensors.setdefault(self._family.output_name, tensors.pop(OUTPUT))
        sizes: dict[str, int] = {}
        if self.adapter is not None:
            tensors, unmerged, sizes = self._adapted(tensors, self.adapter)
        config, sources, unused, window, implied = self._layout(tensors, **sizes)
        tensors, unmerged = {**implied, **tensors}, unmerged and {**implied, **unmerged}
        needed = {source.name for source in sources.values()}
        for problem, names in [
            ("lacks", needed - tensors.keys()),
            ("has no place for", tensors.keys() - needed - unused),
        ]:
            if names:
                raise InputError(
                    f"{self.repository.name} {problem} {len(names)} tensors, such as {min(names)}; "
                    "its weights and its config.json do not describe the same model"
                )

        generation, settings = self._generation or {}, self._family.with_defaults(self.settings)
        if config.has_encoder and (start := start_token(generation)) is not None:
            config = dataclasses.replace(config, start_token=start)
        if (ends := generation.get("eos_token_id")) is None:
            ends = settings["eos_token_id"]
        ends = ends if isinstance(ends, list) else [] if ends is None else [ends]
        if self._generation is None:
            generation = {key: settings[key] for key in GENERATION_KEYS if key in settings}
        return Checkpoint(
            name=self.repository.name,
            config=config,
            end_tokens=tuple(ends),
            read=lambda name: sources[name].read(tensors),
            sliding_window=window,
            presets=Presets(generation, self.settings.get("task_specific_params") or {}),
            read_unmerged=None if unmerged is None else lambda name: sources[name].read(unmerged),
        )

    def _adapted(self, base: Tensors, adapter: Adapter) -> tuple[Tensors, Tensors, dict[str, int]]:
        """The merged tensors, the unmerged ones, and the sizes that the adapter changes."""
        family, prefix = self._family, self._family.adapter_prefix
        if not any(name.startswith(prefix) for name in base):
            base = {prefix + name: read for name, read in base.items()}
        config, sources, *_ = self._layout(base)
        embedding = sources[EMBEDDING].name
        if embedding not in base:
            raise InputError(f"{self.base.name} lacks the tensor {embedding}")
        # Files keep a tied matrix under any one of its names, and an adapter may change just one.
        names = [*family.embedding_names, *[family.output_name] * config.tied]
        tied = [name for name in names if not differ(base, name, embedding)]
        base = base | dict.fromkeys(tied, base[embedding])
        kernels = (source for name, source in sources.items() if name.endswith("/kernel"))
        inputs_first = {source.name for source in kernels if not source.transposed}
        merged, unmerged = adapter.apply(base, tied, inputs_first)
        # An adapter that was trained with added tokens brings a longer embedding.
        return merged, unmerged, {"vocab_size": len(merged[tied[-1]]())}

    def _layout(self, tensors: Tensors, **changes: int) -> CheckpointLayout:
        settings = self._family.with_defaults(self.settings | changes)
        try:
            with locating(self.base.name):
                return self._family.layout(settings, tensors)
        except KeyError as error:
            raise InputError(f"{self.base.name}: config.json lacks the entry {error}") from error


def read_config(repository: Repository) -> Config:
    """From config.json alone, so it fails before any weights are fetched."""
    return HuggingFaceModel(repository).config


def _read_settings(repository: Repository) -> dict[str, Any]:
    settings = repository.read_json("config.json")
    if settings is None:
        repository.check_reached("config.json")
        raise InputError(f"{repository.name} has no config.json, so it is not a model")
    if settings.get("model_type") not in families():
        raise InputError(
            f"{repository.name} is a model of the type {settings.get('model_type')!r}; "
            f"the supported types are {', '.join(families())}"
        )
    if settings.get("quantization_config"):
        raise InputError(
            f"{repository.name} has a quantization_config, which is not implemented; "
            'use the model it was made from, with dtype="int8" if need be'
        )
    if key := next(filter(settings.get, UNSUPPORTED), None):
        raise InputError(
            f"{repository.name} has {key}={settings[key]!r:.40}, which is not implemented"
        )
    return settings
