"""From a hub name, a folder, a file or another library's object to a `Tokenizer`."""

import contextlib
import json
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tokenizers

from spec_jax.checkpoints.repository import Repository
from spec_jax.checkpoints.store import Store, is_remote
from spec_jax.errors import InputError, locating
from spec_jax.text.auto_tokenizer import auto_tokenizer
from spec_jax.text.tokenizer import (
    JsonTokenizer,
    PythonTokenizer,
    SentencePieceTokenizer,
    Tokenizer,
)
from spec_jax.text.with_transformers import export, import_transformers

VOCABULARIES = (
    *("tokenizer.json", "spiece.model", "tokenizer.model", "vocab.json", "sentencepiece.bpe.model"),
)
# Beside a vocab.json, these are the files of a `PythonTokenizer`.
PIECE_MODELS = ("source.spm", "target.spm", "sentencepiece.bpe.model")
SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
CHAT_TEMPLATES = ("chat_template.jinja", "additional_chat_templates/tool_use.jinja")
# The entries of a model's config.json that bear on its tokenizer. With the others left out, the
# sizes of a model share one tokenizer in the cache.
CONFIG_KEYS = ("model_type", "tokenizer_class", "transformers_version")


def find_tokenizer(source: Any, model_type: str | None = None) -> Tokenizer | None:
    """Returns the tokenizer that `source` stands for, or None for a model that has none with it.

    Args:
        source: A hub name, folder, file or `Repository`, or a tokenizer of any of the libraries.
        model_type: The target's, for a tokenizer that has no config.json beside it.
    """
    if isinstance(source, Repository):
        return _from_repository(source, model_type)
    if not isinstance(source, str | os.PathLike):
        return _from_object(source)
    if is_remote(source):
        with locating(f"the tokenizer {source}"):
            content = Store(str(source).rpartition("/")[0]).require(Path(source).name)
        return _from_file(str(source), content, model_type)
    path = Path(source).expanduser()
    if not path.is_file():
        repository = Repository(source, main_files=VOCABULARIES)
        if (found := _from_repository(repository, model_type)) is None:
            repository.check_reached("its tokenizer")
        return found
    # T5X's users give SentencePiece's file, and mean SentencePiece's ids.
    as_t5x = path.suffix == ".model" and _is_t5(model_type)
    settled = (path.parent / "added_tokens.json").exists() or not as_t5x
    if path.name in VOCABULARIES and settled:
        return _from_repository(Repository(path.parent), model_type, path.name)
    return _from_file(str(path), path.read_bytes(), model_type)


def _is_t5(model_type: str | None) -> bool:
    return model_type in (None, "t5", "mt5")


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # tokenizers raises nothing more precise.
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{name} is not a readable tokenizer: {cause}") from error


def _from_file(name: str, content: bytes, model_type: str | None) -> Tokenizer:
    """Reads a tokenizer.json or a SentencePiece model that has no settings beside it."""
    with _reading(name):
        if name.endswith(".json"):
            tokenizer = _from_files(name, {"tokenizer.json": content}, {"model_type": model_type})
            # transformers would pour the pieces into the other algorithm, and say nothing.
            if ("merges" in json.loads(content)["model"]) != tokenizer.has_merges:
                raise InputError(f"{name} is not a tokenizer for a {model_type} model")
            return tokenizer
        if _is_t5(model_type):
            return SentencePieceTokenizer(name, content)
    raise InputError(
        f"{name} has no settings to say which tokens surround a prompt; give the folder that "
        "transformers saved the tokenizer in"
    )


def _from_repository(
    repository: Repository, model_type: str | None, filename: str | None = None
) -> Tokenizer | None:
    paths = map(repository.find, [filename] if filename else VOCABULARIES)
    if (path := next(filter(None, paths), None)) is None:
        return None
    model = repository.read_json("config.json") or {}
    settings, _, added = (repository.read_json(name) or {} for name in SETTINGS)
    if path.suffix == ".model" and _is_t5(model_type) and not (model or settings or added):
        return _from_file(str(path), path.read_bytes(), model_type)
    config = {"model_type": model_type} | {key: model[key] for key in CONFIG_KEYS if key in model}
    if path.name == "vocab.json" and list(filter(None, map(repository.find, PIECE_MODELS))):
        with _reading(str(path)), warnings.catch_warnings(action="ignore"):  # Of unused packages.
            loading = {"trust_remote_code": False, "local_files_only": True}
            built = import_transformers().AutoTokenizer.from_pretrained(path.parent, **loading)
            return PythonTokenizer(str(path), built)
    arguments = {}
    if path.name == "tokenizer.model" and settings.get("add_bos_token") is None:
        arguments["add_bos_token"] = True  # Llama and Mistral were trained with it.
    with _reading(str(path)):
        # transformers reads no other vocabulary beside a tokenizer.json, so none is downloaded.
        names = [path.name] if path.name == "tokenizer.json" else [*VOCABULARIES, "merges.txt"]
        names += [Path(name).name for name in settings.get("fast_tokenizer_files", [])]
        found = {name: repository.find(name) for name in [*names, *SETTINGS, *CHAT_TEMPLATES]}
        files = {name: file.read_bytes() for name, file in found.items() if file}
        return _from_files(str(path), files, config, **arguments)


def _from_files(
    name: str, files: dict[str, bytes], config: dict[str, Any], **arguments: Any
) -> JsonTokenizer:
    """Has transformers read `files` as if they lay beside a model's `config`."""
    config = config | {"model_type": config["model_type"] or _guess_model_type(files)}
    return auto_tokenizer(name, files | {"config.json": json.dumps(config).encode()}, **arguments)


def _guess_model_type(files: dict[str, bytes]) -> str:
    """Returns the family that usually has such files, or "" to take a tokenizer.json as it is."""
    if "tokenizer.json" not in files:
        return "gpt2" if "vocab.json" in files else "t5"
    saved = json.loads(files["tokenizer.json"])
    is_t5 = saved["model"].get("unk_id") == 2 and "</s>" in str(saved.get("post_processor"))
    return "t5" if is_t5 else ""


def _from_object(source: Any) -> Tokenizer:
    if isinstance(source, Tokenizer):
        return source
    name = getattr(source, "name_or_path", "") or type(source).__name__
    if isinstance(source, tokenizers.Tokenizer):
        return JsonTokenizer(name, source.to_str())
    if not hasattr(source, "backend_tokenizer"):
        if hasattr(source, "convert_tokens_to_ids"):
            return PythonTokenizer(name, source)
        raise InputError(
            "a tokenizer is a hub name, a folder, a file, a tokenizers.Tokenizer or a transformers "
            f"tokenizer, not {type(source).__name__}"
        )
    return JsonTokenizer(name, *export(source))
