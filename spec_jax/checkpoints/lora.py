"""A PEFT LoRA adapter, merged into its base model's tensors as they are read."""

import functools
import math
import re
from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np

from spec_jax.checkpoints.repository import Repository
from spec_jax.checkpoints.weight_files import open_safetensors
from spec_jax.errors import InputError
from spec_jax.models.pretrained import Tensors

SETTINGS, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."
FACTOR = re.compile(r"(.+)\.lora_(embedding_)?A(\.weight)?")
NEW_ROWS = ".token_adapter.trainable_tokens_delta"
# PEFT wraps a module that it adapts, and may save the base model's tensor from within the wrapper.
WRAPPED = re.compile(r"\.(token_adapter\.)?(base_layer|original_module)(?=\.)")
# PEFT often gains variants that change the arithmetic, so any other setting is refused if it is on.
KNOWN_SETTINGS = {
    # Those that are read here.
    *("peft_type", "base_model_name_or_path", "revision", "init_lora_weights"),
    *("lora_alpha", "alpha_pattern", "use_rslora", "modules_to_save", "trainable_token_indices"),
    # Those that the stored tensors show.
    *("r", "rank_pattern", "target_modules", "exclude_modules", "bias"),
    *("layers_to_transform", "layers_pattern", "fan_in_fan_out", "ensure_weight_tying"),
    # Those that matter only in training, or beside a variant that is refused.
    *("lora_dropout", "inference_mode", "merge_weights", "task_type", "auto_mapping"),
    *("eva_config", "velora_config", "runtime_config", "peft_version"),
    *("megatron_core", "qalora_group_size"),
}
# The other values of init_lora_weights change the base model's own weights.
KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")


class Adapter:
    def __init__(self, repository: Repository, settings: dict[str, Any]) -> None:
        self.name, self._repository, self._settings = repository.name, repository, settings
        refused = [key for key, value in settings.items() if value and key not in KNOWN_SETTINGS]
        refused += ["peft_type"] * (settings.get("peft_type") != "LORA")
        if settings.get("init_lora_weights", True) not in KEEP_THE_BASE:
            refused.append("init_lora_weights")
        if refused:
            raise InputError(
                f"the adapter {self.name} has {refused[0]}={settings.get(refused[0])!r:.40}, which "
                "is not implemented; merge it with PEFT's merge_and_unload(), and save that"
            )

    def base(self) -> Repository:
        """The model that it names."""
        try:
            if not (name := self._settings.get("base_model_name_or_path")):
                raise InputError(f"set base_model_name_or_path in its {SETTINGS}")
            base = Repository(name, self._settings.get("revision"))
            if base.find(SETTINGS) and not base.folder.samefile(self._repository.folder):
                raise InputError(f"{base.name} holds an adapter too; merge that one first")
        except InputError as error:
            merged = f". If the weights beside it are merged already, remove its {SETTINGS}"
            hint = merged if self._repository.find("config.json") else ""
            raise InputError(f"the base model of the adapter {self.name}: {error}{hint}") from error
        return base

    def apply(
        self, base: Tensors, tied: Sequence[str], inputs_first: Container[str]
    ) -> tuple[Tensors, Tensors]:
        """The adapted model's tensors, as a PeftModel computes with them.

        Args:
            base: The base model's tensors.
            tied: The names under which `base` has its embedding.
            inputs_first: The matrices in `base` that are [inputs, outputs], as GPT-2's are.

        Returns:
            The tensors; and the same with each adapted matrix left as a flat list of its factors,
            which unlike their product is the same on every machine.
        """
        if (path := self._repository.find(WEIGHTS)) is None:
            self._repository.check_reached(WEIGHTS)
            raise InputError(f"{self.name} lacks {WEIGHTS}; pickled adapters are never opened")
        own = {name.removeprefix(PREFIX): read for name, read in open_safetensors(path).items()}
        factors = {name: own.pop(name) for name in list(own) if ".lora_" in name}
        whole = self._with_saved_tensors(base, own, tied)
        merged, unmerged, left = dict(whole), dict(whole), set(factors)
        for match in filter(None, map(FACTOR.fullmatch, factors)):
            module, first = match[1], match[0]
            second, name = re.sub(r"A(\.weight)?$", r"B\1", first), f"{module}.weight"
            if second in factors and name in whole:
                transposed = bool(match[2]) or name in inputs_first
                parts = whole[name], factors[first], factors[second]
                merged[name] = functools.partial(self._merge, module, transposed, *parts)
                unmerged[name] = functools.partial(self._concatenate, module, *parts)
                left -= {first, second}
        if left:
            raise InputError(f"the base model of {self.name} has no place for its {min(left)}")
        return merged, unmerged

    def _with_saved_tensors(self, base: Tensors, saved: Tensors, tied: Sequence[str]) -> Tensors:
        """`saved` are all the adapter's tensors but its factors."""
        copied_modules = tuple(self._settings.get("modules_to_save") or ())
        tensors, copies, new_rows = dict(base), {}, {}
        for name, read in saved.items():
            plain = WRAPPED.sub("", name).replace(".modules_to_save.", ".")
            in_copy = ".modules_to_save." in name or any(
                plain.rsplit(".", depth)[0].endswith(copied_modules)
                for depth in range(1, plain.count(".") + 1)
            )
            if name.endswith(NEW_ROWS):
                new_rows[name.removesuffix(NEW_ROWS)] = read
            elif in_copy and not WRAPPED.search(name):
                copies[plain] = read  # A trained copy of a module is tied to no other.
            else:  # The base model's own tensor: a resized embedding, or a trained bias.
                tensors |= dict.fromkeys(tied if plain in tied else [plain], read)
        originals = dict(tensors)
        for module, read in new_rows.items():
            if (name := f"{module}.weight") not in originals:
                raise InputError(f"the base model of {self.name} has no place for its {module}")
            if (indices := self._token_indices(module)) is not None:
                changed = functools.partial(self._replace_rows, indices, originals[name], read)
                tensors |= dict.fromkeys(tied if name in tied else [name], changed)
        return tensors | copies

    def _token_indices(self, module: str) -> list[int] | None:
        """None for a module that only shares the rows of another, to which it is tied."""
        indices = self._settings.get("trainable_token_indices")
        if isinstance(indices, dict):
            return next((each for key, each in indices.items() if module.endswith(key)), None)
        return indices

    def _replace_rows(self, indices: list[int], *parts: Callable[[], np.ndarray]) -> np.ndarray:
        table, rows = (read().astype(np.float32) for read in parts)
        if max(indices) >= len(table) or rows.shape != (len(indices), table.shape[1]):
            raise InputError(
                f"the trainable_token_indices of {self.name} do not fit its base model; save it "
                "with save_embedding_layers=True"
            )
        table[indices] = rows
        return table

    def _scale(self, module: str, rank: int) -> float:
        patterns = (self._settings.get("alpha_pattern") or {}).items()
        own = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
        alpha = next(own, self._settings.get("lora_alpha", 8))
        return float(alpha / (math.sqrt(rank) if self._settings.get("use_rslora") else rank))

    def _merge(self, module: str, transposed: bool, *parts: Callable[[], np.ndarray]) -> np.ndarray:
        weight, down, up = (read().astype(np.float32) for read in parts)
        change = (up @ down).T if transposed else up @ down
        if change.shape != weight.shape:
            raise InputError(f"{module} of the adapter {self.name} does not fit its base model")
        return np.asarray(weight + np.float32(self._scale(module, len(down))) * change)

    def _concatenate(self, module: str, *parts: Callable[[], np.ndarray]) -> np.ndarray:
        weight, down, up = (read() for read in parts)
        scale = np.array(self._scale(module, len(down)))
        return np.concatenate([x.astype(np.float32).ravel() for x in (weight, down, up, scale)])


def find_adapter(repository: Repository) -> Adapter | None:
    settings = repository.read_json(SETTINGS)
    return None if settings is None else Adapter(repository, settings)
