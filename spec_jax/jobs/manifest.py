"""How an output was begun, so that it is carried on only in the same way."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from spec_jax.checkpoints.repository import Commits
from spec_jax.durable import fitting, read_versioned, replace_text, replacing
from spec_jax.errors import InputError
from spec_jax.jobs.upgrades import FORMAT_VERSION, UNKNOWN, upgrade_manifest

WORK = ".spec_jax"  # The folder beside an output that holds its manifest and its journal.
RATES = "rates"  # In `models`: those of the machine that began the run.

Settings = Mapping[str, Any]


class ChangedRunError(InputError):
    """`change` says how the stored run differs."""

    def __init__(self, output: Path, change: str) -> None:
        super().__init__(f"{output} {change}; change it back, or use another output folder")
        self.change = change


class Manifest(NamedTuple):
    """With no arguments, that of a run which has not begun.

    Attributes:
        settings: All that the output depends on, as far as it is known before loading.
        models: What is known only once the weights have been read.
        hub_commits: What each hub name stood for. None means whichever commit is cached.
    """

    settings: Mapping[str, Any] = {}
    models: Mapping[str, Any] = {}
    hub_commits: Mapping[str, str] | None = {}

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        return cls.of(read_versioned(path, FORMAT_VERSION), path)

    @classmethod
    def of(cls, stored: dict[str, Any], path: Path) -> "Manifest":
        """`stored` is the content of the file at `path`, in any version of the format."""
        if not isinstance(stored.get("settings"), dict):
            raise InputError(f"{path} is damaged: it has no settings")
        stored = upgrade_manifest(stored)
        return cls(stored["settings"], stored["models"], stored["commits"])

    def as_json(self, **notes: Any) -> str:
        """`notes` are further fields, which are for people to read."""
        content = {"settings": self.settings, "models": self.models, "commits": self.hub_commits}
        return json.dumps({"format_version": FORMAT_VERSION} | content | notes, indent=2)

    def commits(self) -> Commits:
        return Commits(dict(self.hub_commits or {}), prefer_cached=self.hub_commits is None)


class ManifestFile:
    """Compares an output's manifest with today's run, and keeps it up to date.

    Whoever writes through it must hold the output's lock.

    Args:
        output: The file or folder that it describes.
        settings: Those of today's run.
        defaults: What a setting must be if the stored run is older, and does not mention it.
        path: Where it is, if not at `manifest_of(output)`.
    """

    def __init__(
        self,
        output: Path,
        settings: Settings,
        defaults: Settings | None = None,
        path: Path | None = None,
    ) -> None:
        self._output, self.path = output, path or manifest_of(output)
        self._settings, self._defaults = json.loads(json.dumps([settings, defaults or {}]))

    def change(self) -> str | None:
        """Says how the stored settings differ from today's, if they do."""
        if not self.path.exists():
            return "exists, with no record of how it was made"
        stored = Manifest.read(self.path).settings
        for name, now in self._settings.items():
            then = stored.get(name, self._defaults.get(name))
            if then not in (now, UNKNOWN) and not (now in (None, []) and then in (None, [])):
                return f"was begun with {name} = {then!r}, and it is now {now!r}"
        return None

    def begin(self, has_begun: bool) -> None:
        """Records the settings. If some work is stored already, it refuses other settings."""
        if not has_begun:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            replace_text(self.path, Manifest(self._settings).as_json())
        elif change := self.change():
            if not self.path.exists():  # There are no settings to change back.
                raise InputError(f"{self._output} {change}; use another output folder")
            raise ChangedRunError(self._output, change)

    def confirm(self, models: Mapping[str, Any], commits: Mapping[str, str]) -> None:
        """Records the models before any work is stored, or refuses if one has changed."""
        stored = read_versioned(self.path, FORMAT_VERSION)
        before = Manifest.of(stored, self.path)
        for name in models.keys() & before.models.keys() - {RATES}:
            if models[name] != before.models[name]:
                raise ChangedRunError(self._output, f"was begun with another {name}")
        after = Manifest(self._settings, {**before.models, **models}, dict(commits))
        if after != before or stored["format_version"] < FORMAT_VERSION:
            replace_text(self.path, after.as_json())

    def write_with_output(self, text: str, commits: Mapping[str, str], **notes: Any) -> None:
        """Writes an output that is made all at once, and its manifest.

        An old output stays until both new files are whole. Wherever a kill interrupts this, no
        manifest stands beside an output that it is untrue of.
        """
        output, manifest = self._output, Manifest(self._settings, {}, dict(commits))
        content = {self.path: manifest.as_json(**notes), output: text}
        self.path.parent.mkdir(parents=True, exist_ok=True)
        first, last = (output, self.path) if output.exists() else (self.path, output)
        with replacing(last) as new_last:
            new_last.write_text(content[last], encoding="utf-8")
            with replacing(first) as new_first:
                new_first.write_text(content[first], encoding="utf-8")
                self.path.unlink(missing_ok=True)


def manifest_of(output: Path) -> Path:
    return fitting(output.parent / WORK, output.name, ".json")
