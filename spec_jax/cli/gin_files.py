"""Gin files: where they are found, and what they bind."""

import difflib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gin

from spec_jax.bench.experiment import Experiment
from spec_jax.cli.path import SHIPPED
from spec_jax.data.sources import Data
from spec_jax.data.text_files import decode
from spec_jax.errors import InputError
from spec_jax.jobs.infer import Run
from spec_jax.loading.loader import load
from spec_jax.text.options import Options
from spec_jax.training.settings import Training

INCLUDE = re.compile(r"""^include\s+['"](.+?)['"].*$""", re.MULTILINE)
IMPORTS_T5X = re.compile(r"""^((from|import)\s+t5x\b|include\s+['"]t5x/)""", re.MULTILINE)
BARE_TEXT = re.compile(r"[^\'\"\[({@%].*")
T5X_BINDINGS = {
    "DatasetConfig.batch_size": "spec_jax.infer.batch_size",
    "DatasetConfig.split": "spec_jax.data.split",
    "DatasetConfig.": "under spec_jax.data",
    "RestoreCheckpointConfig.path": "CHECKPOINT_PATH",
    "RestoreCheckpointConfig.dtype": "spec_jax.load.dtype",
    "PjitPartitioner.": "spec_jax.load.mesh",
    "num_decodes": "spec_jax.generate.num_beams",
    "beam_search.alpha": "spec_jax.generate.length_penalty",
    "temperature_sample.": "under spec_jax.generate",
}

gin.external_configurable(load, "load", module="spec_jax")
gin.external_configurable(Options, "generate", module="spec_jax")
gin.external_configurable(Data, "data", module="spec_jax")
gin.external_configurable(Run, "infer", module="spec_jax")
gin.external_configurable(Training, "train", module="spec_jax")
gin.external_configurable(Experiment, "bench", module="spec_jax")


def read_gin(
    wanted: Sequence[str],
    files: Sequence[str],
    bindings: Sequence[str] = (),
    search_paths: Sequence[str] = (),
) -> dict[str, dict[str, Any]]:
    """The keyword arguments that the files, then the bindings, give to each `spec_jax.<name>`."""
    roots = [Path(), *map(Path, search_paths), SHIPPED]
    gin.clear_config()
    try:
        texts = [_parse_file(file, roots, ()) for file in files]
        _parse_bindings(bindings)
        _refuse_stray_macros(bindings, texts)
        return {name: _bound(name) for name in wanted}
    finally:
        gin.clear_config()


def _parse_file(name: str, roots: list[Path], includers: tuple[Path, ...]) -> str:
    """Returns the text of the file and of those it includes.

    Includes are followed here, because gin's search is global and crashes on a missing file.
    """
    path = next((root / name for root in roots if (root / name).is_file()), None)
    if path is None:
        raise InputError(f"the gin file {name} is in none of {', '.join(map(str, roots))}")
    if path in includers:
        raise InputError(f"{path} includes itself")
    with path.open("rb") as file:
        text = "".join(decode(file, str(path)))
    if IMPORTS_T5X.search(text):
        raise InputError(
            f"{path} is a gin file for T5X; run it with T5X and the plug-in, as docs/t5x.md shows"
        )
    parsed, included = 0, ""
    for include in [*INCLUDE.finditer(text), None]:
        blank_lines = "\n" * text.count("\n", 0, parsed)  # So that gin counts lines rightly.
        _parse_text(blank_lines + text[parsed : include.start() if include else None], str(path))
        if include:
            included += _parse_file(include[1], roots, (*includers, path))
            parsed = include.end()
    return f"{text}\n{included}"


def _refuse_stray_macros(bindings: Sequence[str], texts: Sequence[str]) -> None:
    """gin lets any macro be set, so a mistyped one would be ignored."""
    used = set(re.findall(r"%(\w+)", "\n".join([*texts, *bindings])))
    for name in (binding.partition("=")[0].strip() for binding in bindings):
        if name.isidentifier() and name not in used:
            close = difflib.get_close_matches(name, used, n=1)
            hint = f"; did you mean {close[0]}?" if close else ""
            raise InputError(f"no gin file uses the macro {name}{hint}")


def _parse_bindings(bindings: Sequence[str]) -> None:
    try:
        _parse_text("\n".join(bindings), "the gin bindings")  # Together, since imports are shared.
    except InputError:
        for binding in bindings:  # To name the one at fault.
            _parse_text(binding, f"the binding {binding.partition('=')[0].strip()}", binding)
        raise


def _parse_text(text: str, place: str, binding: str = "") -> None:
    try:
        gin.parse_config(text)
    except Exception as error:  # gin passes on whatever its tokenizer or an import raised.
        line = re.search(r"line (\d+)", str(error))
        cause = str(error).strip().partition("\n")[0]
        name, _, value = (part.strip() for part in binding.partition("="))
        if ours := next((ours for theirs, ours in T5X_BINDINGS.items() if theirs in name), None):
            cause = f"that is T5X's; here it is {ours}"
        elif isinstance(error, SyntaxError) and BARE_TEXT.fullmatch(value):
            cause = (
                f'text needs quotes, which the shell must not remove: --gin.{name}=\\"{value}\\"'
            )
        place += f", line {line[1]}" if line and not binding else ""
        raise InputError(f"{place}: {cause}") from error


def _bound(name: str) -> dict[str, Any]:
    for value in gin.get_bindings(f"spec_jax.{name}", resolve_references=False).values():
        _require_macros(value)
    return dict(gin.get_bindings(f"spec_jax.{name}"))


def _require_macros(value: Any) -> None:
    for reference in gin.config.iterate_references(value):
        if not str(reference).startswith("%"):
            continue
        macro = "/".join(reference.scopes)
        try:
            inner = gin.query_parameter(f"%{macro}")
        except ValueError:
            inner = "%gin.REQUIRED"
        if str(inner) == "%gin.REQUIRED":
            raise InputError(f"the macro {macro} has no value; set it with --gin.{macro}=...")
        _require_macros(inner)
