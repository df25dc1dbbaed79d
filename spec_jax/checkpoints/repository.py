"""The files of a model, in a local folder or on the Hugging Face hub."""

import json
import os
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors

from spec_jax.errors import InputError


class Repository:
    def __init__(self, name: str | os.PathLike[str]) -> None:
        if not isinstance(name, str | os.PathLike) or not str(name):
            raise InputError(f"a model is given by its hub name or its folder, not by {name!r}")
        self.name = os.fspath(name)
        path = Path(self.name).expanduser()
        self.folder = path if path.is_dir() else None
        if self.folder is None and path.exists():
            raise InputError(f"{self.name} is a file; give the folder that holds it")
        if self.folder is None and (not isinstance(name, str) or self.name[0] in "./~"):
            raise InputError(f"the folder {self.name} does not exist")

    def find(self, filename: str) -> Path | None:
        """The file's local path, downloading it if need be, or None if there is no such file."""
        if self.folder is not None:
            path = self.folder / filename
            return path if path.is_file() else None
        try:
            # The cache first: a model then stays the same from run to run, and loads offline.
            cached = huggingface_hub.try_to_load_from_cache(self.name, filename)
            if cached is not None:
                return Path(cached) if isinstance(cached, str) else None
            return Path(huggingface_hub.hf_hub_download(self.name, filename))
        except Exception as error:  # The hub's HTTP client has errors of its own, which vary.
            if not self._lacks_only_the_file(error):
                raise InputError(self._explain(filename, error)) from error
            return None

    def bytes_to_download(self, filename: str) -> int | None:
        """None if there is no such file."""
        cached = self.folder or huggingface_hub.try_to_load_from_cache(self.name, filename)
        if cached is not None:
            return 0 if self.find(filename) else None
        try:
            url = huggingface_hub.hf_hub_url(self.name, filename)
            return huggingface_hub.get_hf_file_metadata(url).size
        except Exception as error:
            if getattr(getattr(error, "response", None), "status_code", None) == 404:
                return None
            raise InputError(self._explain(filename, error)) from error

    def read_json(self, filename: str) -> dict[str, Any] | None:
        path = self.find(filename)
        if path is None:
            return None
        try:
            content = json.loads(path.read_bytes())
        except (ValueError, OSError) as error:
            raise InputError(f"cannot read {path}: {error}") from error
        if not isinstance(content, dict):
            raise InputError(f"{path} should hold a JSON object")
        return content

    def _lacks_only_the_file(self, error: Exception) -> bool:
        if isinstance(error, hub_errors.LocalEntryNotFoundError):
            # Offline, a model that is cached is taken to be whole.
            return isinstance(huggingface_hub.try_to_load_from_cache(self.name, "config.json"), str)
        return isinstance(error, hub_errors.EntryNotFoundError)

    def _explain(self, filename: str, error: Exception) -> str:
        if isinstance(error, hub_errors.GatedRepoError):
            return f"{self.name} is gated: accept its terms on the hub, then run `hf auth login`"
        if isinstance(error, hub_errors.HFValidationError | hub_errors.RepositoryNotFoundError):
            return (
                f"{self.name!r} is neither a folder nor a model on the Hugging Face hub; check "
                "the spelling, or run `hf auth login` if it is private"
            )
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        return (
            f"{self.name!r} is not a folder, and its {filename} could not be fetched from the "
            f"Hugging Face hub ({cause}); check the name and the connection"
        )
