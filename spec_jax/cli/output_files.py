"""Checks and reserves a place to write to, before there is any work to lose."""

import contextlib
import os
from pathlib import Path

from spec_jax.durable import work_folder, writing_alone
from spec_jax.errors import InputError

reserved = contextlib.ExitStack()  # `main` closes it when the command ends.


def check_output(
    name: str, overwrite: bool, source: str | None = None, resumes: bool = False
) -> Path:
    """`resumes` allows a file that exists because this command has left it unfinished."""
    path = Path(name).expanduser()
    if path.is_dir():
        raise InputError(f"{path} is a folder; give the name of a file")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InputError(f"cannot write {path}: its folder is missing or read-only")
    if path.is_file() or not path.exists():  # Commands may share a device, such as /dev/null.
        reserved.enter_context(writing_alone(path))
    source = source and os.path.expanduser(source)
    if path.is_file() and source and os.path.exists(source) and path.samefile(source):
        raise InputError(f"{path} is the input too; write to another file")
    if path.is_file() and not overwrite and not (resumes and work_folder(path).is_dir()):
        raise InputError(f"{path} exists; choose another name, or pass --overwrite")
    return path
