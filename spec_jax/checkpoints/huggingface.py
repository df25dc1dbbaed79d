"""Checkpoints in the format of Hugging Face's transformers."""

from typing import Any

from spec_jax.checkpoints.checkpoint import Checkpoint
from spec_jax.checkpoints.huggingface_causal import describe_gpt2, describe_llama
from spec_jax.checkpoints.huggingface_t5 import describe_t5
from spec_jax.checkpoints.repository import Repository
from spec_jax.checkpoints.safetensors_files import Description, SafetensorsFiles
from spec_jax.errors import InputError
from spec_jax.models.assembly import Config

ARCHITECTURES = {
    **dict.fromkeys(("t5", "mt5"), describe_t5),
    "gpt2": describe_gpt2,
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), describe_llama),
}
END_TOKENS = {"t5": 1, "mt5": 1, "gpt2": 50256, "llama": 2, "mistral": 2}  # Where files are silent.


def read_config(repository: Repository) -> Config:
    """From config.json alone, so it fails before any weights are fetched."""
    return _describe(repository, _read_settings(repository), SafetensorsFiles(None)).config


def open_huggingface(repository: Repository) -> Checkpoint:
    settings, files = _read_settings(repository), SafetensorsFiles(repository)
    config, sources, unused, window = _describe(repository, settings, files)
    needed = {source.name for source in sources.values()}
    for problem, names in [
        ("lacks", needed - set(files.files)),
        ("has no place for", set(files.files) - needed - unused),
    ]:
        if names:
            raise InputError(
                f"{repository.name} {problem} {len(names)} tensors, such as {min(names)}; "
                "its weights and its config.json do not describe the same model"
            )

    ends = (repository.read_json("generation_config.json") or {}).get("eos_token_id")
    if ends is None:
        ends = settings.get("eos_token_id", END_TOKENS.get(settings["model_type"]))
    end_tokens = tuple(ends) if isinstance(ends, list) else () if ends is None else (ends,)
    return Checkpoint(
        repository.name, config, end_tokens, lambda name: sources[name].read(files), window
    )


def _read_settings(repository: Repository) -> dict[str, Any]:
    settings = repository.read_json("config.json")
    if settings is None:
        raise InputError(f"{repository.name} has no config.json, so it is not a model")
    if settings.get("model_type") not in ARCHITECTURES:
        raise InputError(
            f"{repository.name} is a model of the type {settings.get('model_type')!r}; "
            f"the supported types are {', '.join(ARCHITECTURES)}"
        )
    if settings.get("quantization_config"):
        raise InputError(
            f"{repository.name} has a quantization_config, which is not implemented; "
            'use the model it was made from, with dtype="int8" if need be'
        )
    return settings


def _describe(
    repository: Repository, settings: dict[str, Any], files: SafetensorsFiles
) -> Description:
    try:
        return ARCHITECTURES[settings["model_type"]](settings, files)
    except KeyError as error:
        raise InputError(f"{repository.name}: config.json lacks the entry {error}") from error
    except InputError as error:
        raise InputError(f"{repository.name}: {error}") from error
