"""Reads gin files and bindings into gin, a statement at a time.

gin's own reader would import T5X wherever a file does. This one gives T5X's names to stand-ins.
"""

import contextlib
import re
import sys
import tokenize
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gin
from gin import config_parser

from spec_jax.cli.path import SHIPPED
from spec_jax.data.text_files import decode
from spec_jax.data.user_modules import importing
from spec_jax.errors import InputError
from spec_jax.t5x import includes, stand_ins

BARE_TEXT = re.compile(r"[^\'\"\[({@%].*")
OWN_NAME = re.compile(r"spec_jax\.\w+")
# What to say of T5X's bindings beside our own gin files.
T5X_BINDINGS = {
    "DatasetConfig.batch_size": "spec_jax.infer.batch_size",
    "DatasetConfig.split": "spec_jax.data.split",
    "DatasetConfig.": "under spec_jax.data",
    "RestoreCheckpointConfig.path": "CHECKPOINT_PATH",
    "RestoreCheckpointConfig.dtype": "spec_jax.infer.restore_dtype",
    "PjitPartitioner.": "spec_jax.load.mesh",
    "num_decodes": "spec_jax.generate.num_beams",
    "beam_search.alpha": "spec_jax.generate.length_penalty",
    "temperature_sample.": "under spec_jax.generate",
}


class Key(NamedTuple):
    """What a binding sets. A macro has only a name."""

    scope: str
    name: str
    argument: str

    def __str__(self) -> str:
        return "/".join(filter(None, [self.scope, ".".join(filter(None, self[1:]))]))


class GinReader:
    """Binds what it reads in gin's global configuration, and keeps a record of it.

    Attributes:
        is_t5x: Whether T5X has been imported, which makes this a T5X command.
        bindings: The last value of each, under its full name.
        given: The bindings that the user wrote, and that none of T5X's files overrode.
        used_macros: Those that some value refers to.
        modules: Those that must be imported for the names in `bindings`.
        t5x_names: The full name of each of T5X's configurables, by the name that gin would give it.
    """

    def __init__(self, search_paths: Sequence[str]) -> None:
        self._roots = [Path(), *map(Path, search_paths), SHIPPED]
        self.is_t5x = False
        self.bindings: dict[Key, Any] = {}
        self.given: dict[Key, None] = {}
        self.used_macros: set[str] = set()
        self.modules: set[str] = set()
        self.t5x_names = {name: name for name in stand_ins.USUAL}

    def read_file(self, name: str, includers: tuple[Path | str, ...] = ()) -> None:
        """Includes are followed here, because gin's search is global and crashes if it fails."""
        source, text = self._find(name)
        if source in includers:
            raise InputError(f"{source} includes itself")
        self._read(text, _Names(self), (*includers, source))

    def read_bindings(self, bindings: Sequence[str]) -> list[str]:
        """Reads those of a command line, which share their imports. Returns the macros they set."""
        names, macros = _Names(self), []
        for binding in bindings:
            keys = self._read(binding, names, ())
            macros += [str(key) for key in keys if not key.argument]
        return macros

    def as_text(self) -> str:
        """One gin file that binds all the same."""
        imports = [f"import {module}\n" for module in sorted(self.modules)]
        lines = [f"{key} = {value!r}\n" for key, value in self.bindings.items()]
        return "".join(["from __gin__ import dynamic_registration\n", *imports, "\n", *lines])

    def _find(self, name: str) -> tuple[Path | str, str]:
        # gin also finds a file inside a package, by its path from the folder that holds that.
        for root in (*self._roots, *map(Path, sys.path)):
            if (path := root / name).is_file():
                with path.open("rb") as file:
                    return path, "".join(decode(file, str(path)))
        own_name = includes.name_in_t5x(name)
        if own_name and (text := includes.describe(own_name)):
            return own_name, text
        known = "; of T5X's files, only those for inference with T5, mT5 and ByT5 are built in"
        raise InputError(
            f"the gin file {name} is in none of {', '.join(map(str, self._roots))}"
            + (known if own_name else "")
        )

    def _read(self, text: str, names: "_Names", files: tuple[Path | str, ...]) -> list[Key]:
        """`files` ends with the one that has this text. It is empty for the command line."""
        is_users = not files or includes.name_in_t5x(str(files[-1])) not in includes.INCLUDES
        keys: list[Key] = []
        with self._explaining(text, files, lambda: 1):
            parser = config_parser.ConfigParser(text, names)
        while True:
            with self._explaining(text, files, lambda: parser.current_token.start[0]):
                statement = parser.parse_statement()
            if statement is None:
                return keys
            if isinstance(statement, config_parser.IncludeStatement):
                self.read_file(statement.filename, files)
                continue
            with self._explaining(text, files, lambda: statement.location.line_num):  # noqa: B023
                if isinstance(statement, config_parser.ImportStatement):
                    names.add(statement)
                elif isinstance(statement, config_parser.BindingStatement):
                    keys.append(key := self._bind(statement, names))
                    self.given.pop(key, None)
                    self.given |= {key: None} if is_users else {}

    def _bind(self, statement: Any, names: "_Names") -> Key:
        key = Key(statement.scope, statement.selector, statement.arg_name)
        if key.argument:
            name, selector = names.resolve(key.name)
            key = key._replace(name=name)
            if not stand_ins.is_t5x(name) or stand_ins.has_effect(name, key.argument):
                gin.bind_parameter((key.scope, selector, key.argument), statement.value)
        else:
            gin.bind_parameter((str(key), "gin.macro", "value"), statement.value)
        self.bindings[key] = statement.value
        return key

    @contextlib.contextmanager
    def _explaining(
        self, text: str, files: tuple[Path | str, ...], line: Callable[[], int]
    ) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # gin passes on whatever its tokenizer or an import raised.
            has_place = isinstance(error, SyntaxError | tokenize.TokenError)
            cause = str(error.args[0] if has_place else error).strip().partition("\n")[0]
            if files:
                number = error.lineno if isinstance(error, SyntaxError) else line()
                raise InputError(f"{files[-1]}, line {number}: {cause}") from error
            name, _, value = (part.strip() for part in text.partition("="))
            ours = next((ours for theirs, ours in T5X_BINDINGS.items() if theirs in name), None)
            if ours and not self.is_t5x:
                cause = f"that is T5X's; here it is {ours}"
            elif isinstance(error, SyntaxError) and BARE_TEXT.fullmatch(value):
                quoted = f'--gin.{name}=\\"{value}\\"'
                cause = f"text needs quotes, which the shell must not remove: {quoted}"
            raise InputError(f"the binding {name}: {cause}") from error


class _Reference(gin.config.ConfigurableReference):
    """It prints by a name that a gin file can use, where gin's own would show a stand-in's."""

    text = ""

    def __repr__(self) -> str:
        return self.text


class _Names(gin.config.ParserDelegate):
    """What the names in one file stand for, which depends on its imports."""

    def __init__(self, reader: GinReader) -> None:
        super().__init__()
        self._reader, self._context = reader, gin.config.ParseContext()
        self._imports: dict[str, Any] = {}  # The statements, by the name that each binds.

    def add(self, statement: Any) -> None:
        module = statement.module
        self._imports[statement.bound_name()] = statement
        if module == "spec_jax.t5x.plugin":
            raise InputError("the plug-in is only for T5X itself; leave this file out")
        if stand_ins.is_t5x(module):
            self._reader.is_t5x = True
            module = "t5x"
        else:
            with importing(module):
                self._context.process_import(statement)
        if not module.startswith("__gin__"):
            self._reader.modules.add(module)

    def resolve(self, selector: str) -> tuple[str, str]:
        """Returns a configurable's full name, and the selector under which gin has it."""
        if OWN_NAME.fullmatch(selector):  # These need no import.
            return selector, selector
        if name := self._t5x_name(selector):
            return name, stand_ins.selector_of(name)
        if (found := self._context.get_configurable(selector)) is None:
            raise InputError(f"no configurable is called {selector}")
        if OWN_NAME.fullmatch(found.selector) or found.selector.startswith("gin."):
            return found.selector, found.selector
        if found.import_source:
            module, name = found.import_source[0].module, found.import_source[1]
        else:
            module, name = found.wrapped.__module__, found.wrapped.__qualname__
        self._reader.modules.add(module)
        return f"{module}.{name}", found.selector

    def _t5x_name(self, selector: str) -> str | None:
        first, _, rest = selector.partition(".")
        known = self._reader.t5x_names
        if statement := self._imports.get(first):
            if not stand_ins.is_t5x(statement.module):  # It may be called `models` too.
                return None
            module = statement.module if statement.is_from or statement.alias else first
            name = stand_ins.full_name(f"{module}.{rest}")
            known[f"{statement.partial_path()}.{rest}"] = name
            return name
        if not self._reader.is_t5x:
            return None
        # gin takes any end of a name for the whole.
        ending = "." + stand_ins.full_name(re.sub(r"^infer_script\.", "__main__.", selector))
        matches = {name for alias, name in known.items() if f".{alias}".endswith(ending)}
        if len(matches) > 1:
            raise InputError(f"{selector} could be {' or '.join(sorted(matches))}")
        return next(iter(matches), None)

    def configurable_reference(self, scoped_selector: str, evaluate: bool) -> Any:
        *scopes, selector = scoped_selector.split("/")
        name, selector = self.resolve(selector)
        reference = _Reference("/".join([*scopes, selector]), evaluate)
        reference.text = f"@{'/'.join([*scopes, name])}{'()' if evaluate else ''}"
        return reference

    def macro(self, name: str) -> Any:
        self._reader.used_macros.add(name)
        return super().macro(name)
