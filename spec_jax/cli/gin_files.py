"""What gin files bind, whether they were written for spec_jax or for T5X."""

import difflib
import logging
from collections.abc import Iterable, Sequence
from typing import Any

import gin

from spec_jax.bench.experiment import Experiment
from spec_jax.cli.gin_parsing import GinReader, Key
from spec_jax.data.sources import Data
from spec_jax.errors import InputError
from spec_jax.jobs.infer import Run
from spec_jax.loading.loader import load
from spec_jax.t5x import stand_ins
from spec_jax.t5x.command import DRAFT_MACROS, Command
from spec_jax.text.options import Options
from spec_jax.training.settings import Training

log = logging.getLogger(__name__)

gin.external_configurable(load, "load", module="spec_jax")
gin.external_configurable(Options, "generate", module="spec_jax")
gin.external_configurable(Data, "data", module="spec_jax")
gin.external_configurable(Run, "infer", module="spec_jax")
gin.external_configurable(Training, "train", module="spec_jax")
gin.external_configurable(Experiment, "bench", module="spec_jax")


class Bound(dict[str, dict[str, Any]]):
    """The keyword arguments for each `spec_jax.<name>`."""

    t5x_config: str | None = None  # For a T5X command, one gin file that repeats it.


def read_gin(
    wanted: Sequence[str],
    files: Sequence[str],
    bindings: Sequence[str] = (),
    search_paths: Sequence[str] = (),
) -> Bound:
    """What the files, then the bindings, give to each `spec_jax.<name>` that is wanted.

    gin keeps the bindings until the next call, since a task's preprocessors may be configurable.
    """
    gin.clear_config()
    reader = GinReader(search_paths)
    for file in files:
        reader.read_file(file)
    macros = reader.read_bindings(bindings)
    if not reader.is_t5x:
        if stray := _stray_macros(macros, reader.used_macros):
            raise InputError(stray[0])
        return Bound({name: _bound(f"spec_jax.{name}") for name in wanted})

    settings = _read_t5x_command(reader)
    bound = Bound({name: settings.get(name, {}) | _bound(f"spec_jax.{name}") for name in wanted})
    bound.t5x_config = reader.as_text()
    return bound


def _read_t5x_command(reader: GinReader) -> dict[str, dict[str, Any]]:
    command = Command(_bound)
    for macro, argument in DRAFT_MACROS.items():
        if Key("", macro, "") in reader.bindings:
            command.settings["load"][argument] = _bound(f"{macro}/gin.macro")["value"]

    def is_applied(key: Key) -> bool:
        scope = tuple(filter(None, key.scope.split("/")))
        is_called = any((c.name, c.scope[: len(scope)]) == (key.name, scope) for c in command.calls)
        is_called |= key.name in (stand_ins.INPUT_VOCABULARY, stand_ins.OUTPUT_VOCABULARY)
        return is_called and stand_ins.has_effect(key.name, key.argument)

    of_t5x = (key for key in reader.given if key.argument and stand_ins.is_t5x(key.name))
    if idle := [str(key) for key in of_t5x if not is_applied(key)]:
        log.warning("These bindings do not change the result, here or in T5X: %s", ", ".join(idle))
    # T5X lets a command set macros that it never uses, as those for training are.
    macros = (str(key) for key in reader.given if not key.argument)
    for message in _stray_macros(macros, reader.used_macros | DRAFT_MACROS.keys()):
        log.warning("%s", message.replace("no", "No", 1))
    return command.settings


def _stray_macros(macros: Iterable[str], used: set[str]) -> list[str]:
    """A message for each that is not used. gin lets any be set, so it may be mistyped."""
    messages = []
    for name in (name for name in macros if name not in used):
        close = difflib.get_close_matches(name, used, n=1, cutoff=0.75)
        hint = f"; did you mean {close[0]}?" if close else ""
        messages.append(f"no gin file uses the macro {name}{hint}")
    return messages


def _bound(configurable: Any) -> dict[str, Any]:
    """The values that are bound to a configurable or a selector, with references followed."""
    try:
        _require_macros(gin.get_bindings(configurable, resolve_references=False))
        return dict(gin.get_bindings(configurable))
    except InputError:
        raise
    except RecursionError:
        raise InputError("a gin macro or reference is defined by itself") from None
    except Exception as error:  # Following a reference runs whatever it names.
        cause, *notes = str(error).strip().splitlines() or [type(error).__name__]
        called = next((note for note in notes if "In call to" in note), "").partition("(")[0]
        raise InputError(f"gin could not follow a reference: {cause} {called.strip()}") from error


def _require_macros(value: Any) -> None:
    for reference in gin.config.iterate_references(value):
        if not str(reference).startswith("%"):
            _require_macros(gin.get_bindings(reference.scoped_selector, resolve_references=False))
            continue
        macro = "/".join(reference.scopes)
        try:
            inner = gin.query_parameter(f"%{macro}")
        except ValueError:
            inner = "%gin.REQUIRED"
        if str(inner) == "%gin.REQUIRED":
            model = "; add a model's file, such as t5x/examples/t5/t5_1_1/base.gin"
            remedy = model if macro == "MODEL" else f"; set it with --gin.{macro}=..."
            raise InputError(f"the macro {macro} has no value{remedy}")
        _require_macros(inner)
