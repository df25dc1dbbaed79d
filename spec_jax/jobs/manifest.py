"""How a stored run was begun, so that it is carried on only in the same way.

A manifest is a JSON object. `settings` are compared as the run starts. `models` holds what is known
only once the weights have been read, and `commits` what each hub name stood for. Version 1 has no
`models` and version 2 no `commits`; either gains them when it is next carried on. `models` also has
the rates of the machine that began the run and, for a run that was begun before version 3, the rule
that `verifier="auto"` then stood for.
"""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from spec_jax.checkpoints.repository import Commits
from spec_jax.durable import lock, read_versioned, replace_text
from spec_jax.errors import InputError

FORMAT_VERSION = 3
RATES, AUTO_VERIFIER = "rates", "auto verifier"  # Keys of `models`.

Confirm = Callable[[Mapping[str, Any], Mapping[str, str]], None]  # Takes `models` and `commits`.


class ChangedRunError(InputError):
    """`change` says how the stored run differs."""

    def __init__(self, work: Path, change: str) -> None:
        super().__init__(f"{work} {change}; change it back, or use another output folder")
        self.change = change


class Manifest(NamedTuple):
    """With no arguments, that of a run which has not begun."""

    settings: Mapping[str, Any] = {}
    models: Mapping[str, Any] = {}
    hub_commits: Mapping[str, str] | None = {}  # None before version 3.

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        stored = read_versioned(path, FORMAT_VERSION)
        if not isinstance(stored.get("settings"), dict):
            raise InputError(f"{path} is damaged: it has no settings")
        models = stored.get("models", {})
        if stored["format_version"] < 3:
            models[AUTO_VERIFIER] = "token"
        return cls(stored["settings"], models, stored.get("commits"))

    def write(self, path: Path) -> None:
        content = {"settings": self.settings, "models": self.models, "commits": self.hub_commits}
        replace_text(path, json.dumps({"format_version": FORMAT_VERSION} | content, indent=2))

    def commits(self) -> Commits:
        """The releases that recorded no commit kept to the cached one."""
        return Commits(dict(self.hub_commits or {}), prefer_cached=self.hub_commits is None)


@contextlib.contextmanager
def claim(
    work: Path,
    path: Path,
    settings: Mapping[str, Any],
    begun: Callable[[], bool],
    defaults: Mapping[str, Any] | None = None,
) -> Iterator[Confirm]:
    """Keeps other runs away from `work`, and refuses to carry it on with other settings.

    Args:
        work: The run's output.
        path: Its manifest.
        settings: All that the output depends on, as far as it is known before loading.
        begun: Whether any work has been stored.
        defaults: What a setting must be, if the stored run does not mention it.

    Yields:
        A function to call before any work is stored. It records the models and the commits, or
        refuses if a model has changed.
    """
    settings, usual = json.loads(json.dumps([settings, defaults or {}]))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock_file = path.with_suffix(".lock").open("w")
    except OSError as error:
        raise InputError(f"cannot write to {work}: {error.strerror}") from error

    def confirm(models: Mapping[str, Any], commits: Mapping[str, str]) -> None:
        before = Manifest.read(path)
        for name in models.keys() & before.models.keys() - {RATES}:
            if models[name] != before.models[name]:
                raise ChangedRunError(work, f"was begun with another {name}")
        if (after := Manifest(settings, {**before.models, **models}, dict(commits))) != before:
            after.write(path)

    with lock_file:
        lock(lock_file, work)
        if not begun():
            Manifest(settings).write(path)
        elif not path.exists():
            raise InputError(
                f"{work} exists, with no record of how it was made; use another output folder"
            )
        stored = Manifest.read(path).settings
        for name, now in settings.items():
            then = stored.get(name, usual.get(name))
            if now != then and not (now in (None, []) and then in (None, [])):
                raise ChangedRunError(
                    work, f"was begun with {name} = {then!r}, and it is now {now!r}"
                )
        yield confirm
