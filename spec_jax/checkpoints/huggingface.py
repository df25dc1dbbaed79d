"""Checkpoints in the format of Hugging Face's transformers."""

from typing import Any

from spec_jax.checkpoints.checkpoint import Checkpoint
from spec_jax.checkpoints.huggingface_t5 import describe_t5
from spec_jax.checkpoints.repository import Repository
from spec_jax.checkpoints.safetensors_files import SafetensorsFiles
from spec_jax.errors import InputError

ARCHITECTURES = {"t5": describe_t5, "mt5": describe_t5}


def read_settings(repository: Repository) -> dict[str, Any]:
    """The model's config.json, if it is of a kind that can be loaded."""
    settings = repository.read_json("config.json")
    if settings is None:
        raise InputError(f"{repository.name} has no config.json, so it is not a model")
    if settings.get("model_type") not in ARCHITECTURES:
        raise InputError(
            f"{repository.name} is a model of the type {settings.get('model_type')!r}; "
            f"the supported types are {', '.join(ARCHITECTURES)}"
        )
    return settings


def open_huggingface(repository: Repository) -> Checkpoint:
    settings = read_settings(repository)
    files = SafetensorsFiles(repository)
    try:
        config, sources, unused = ARCHITECTURES[settings["model_type"]](settings, files)
    except KeyError as error:
        raise InputError(f"{repository.name}: config.json lacks the entry {error}") from error
    except InputError as error:
        raise InputError(f"{repository.name}: {error}") from error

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
    ends = settings.get("eos_token_id", 1) if ends is None else ends
    end_tokens = tuple(ends) if isinstance(ends, list) else (ends,)
    return Checkpoint(repository.name, config, end_tokens, lambda name: sources[name].read(files))
