"""Checks and reserves a place to write to, before there is any work to lose."""

import contextlib
import logging
import os
from pathlib import Path

from spec_jax.durable import work_folder, writing_alone
from spec_jax.errors import InputError
from spec_jax.jobs.upgrades import was_begun_under_any_name

log = logging.getLogger(__name__)

reserved = contextlib.ExitStack()  # `main` closes it when the command ends.

# The formats of `generate` that a file with each suffix may have. The first is the default.
FORMATS = {
    **dict.fromkeys((".jsonl", ".ndjson"), ("jsonl",)),
    **dict.fromkeys((".txt", ".text", ".md"), ("text", "jsonl", "json", "csv", "tsv")),
    ".json": ("json",),
    ".csv": ("csv",),
    ".tsv": ("tsv",),
}
# Formats that no command writes to --output. Any other suffix, such as a language's code in
# news.de, is taken to say nothing of the format.
UNWRITTEN = {
    *(".xls", ".xlsx", ".xlsm", ".xlsb", ".ods", ".numbers", ".tab", ".psv"),
    *(".doc", ".docx", ".odt", ".rtf", ".pptx", ".epub", ".html", ".htm", ".tex"),
    *(".gz", ".tgz", ".bz2", ".xz", ".zst", ".zstd", ".lz4", ".zip", ".7z", ".rar", ".tar"),
    *(".parquet", ".arrow", ".feather", ".avro", ".orc", ".tfrecord", ".tfrecords"),
    *(".db", ".sqlite", ".sqlite3", ".sql", ".pkl", ".pickle", ".npy", ".npz", ".h5", ".hdf5"),
    *(".xml", ".yaml", ".yml", ".toml", ".ini", ".ipynb", ".srt", ".vtt", ".ass", ".ssa"),
    *(".po", ".pot", ".mo", ".xlf", ".xliff", ".tmx", ".resx", ".strings", ".properties"),
    *(".wav", ".mp3", ".flac", ".ogg", ".mp4"),
}
PICTURES = {".pdf", ".png", ".jpg", ".jpeg", ".gif", ".svg"}  # Only a plot is written as one.


def choose_format(output: Path | None, asked: str | None) -> str:
    """The format in which `generate` writes `output`. `asked` is its --output_format."""
    suffix = output.suffix.lower() if output else ""
    if output and suffix in UNWRITTEN | PICTURES:
        if not was_begun_under_any_name(output):
            raise InputError(
                f"cannot write {output} as a {suffix} file; name it .jsonl, .json, .txt, .csv or "
                ".tsv"
            )
        log.warning("%s is finished as it was begun, which is not as a %s file.", output, suffix)
    allowed = FORMATS.get(suffix, (asked or "jsonl",))
    if asked and asked not in allowed:
        raise InputError(
            f"{output} is named as a {suffix} file, but --output_format is {asked}; leave that "
            "flag out, or choose another name"
        )
    return asked or allowed[0]


def can_resume(output: Path) -> bool:
    """Whether a run can keep its journal beside `output`. A pipe or a device has no such place."""
    if output.exists() and not output.is_file():
        return False
    if not (is_writable := os.access(work_folder(output).parent, os.W_OK)):
        log.warning("The folder of %s is read-only, so this run cannot be resumed.", output)
    return is_writable


def check_output(
    name: str, overwrite: bool, source: str | None = None, resumes: bool = False
) -> Path:
    """Returns the path, which no other command may write until this one ends.

    Args:
        name: The file that the user named.
        overwrite: Whether it may exist.
        source: The command's input, which is never replaced.
        resumes: It is for a run that may have left it unfinished. That run takes the lock
            itself, so here it is only tried. Otherwise it is for a report or a plot.
    """
    path = Path(name).expanduser()
    suffix = path.suffix.lower()
    if not resumes and (suffix in UNWRITTEN or "json" not in FORMATS.get(suffix, ["json"])):
        raise InputError(f"cannot write {path} as a {suffix} file; a report is a .json file")
    if path.is_dir():
        raise InputError(f"{path} is a folder; give the name of a file")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InputError(f"cannot write {path}: its folder is missing or read-only")
    if path.is_file() or not path.exists():  # Commands may share a device, such as /dev/null.
        with contextlib.ExitStack() as briefly:
            (briefly if resumes else reserved).enter_context(writing_alone(path))
    source = source and os.path.expanduser(source)
    if path.is_file() and source and os.path.exists(source) and path.samefile(source):
        raise InputError(f"{path} is the input too; write to another file")
    if path.is_file() and not overwrite and not (resumes and work_folder(path).is_dir()):
        raise InputError(f"{path} exists; choose another name, or pass --overwrite")
    return path
