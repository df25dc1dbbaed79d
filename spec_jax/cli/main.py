"""Picks a command, and turns a user's mistake into one line and exit status 2."""

import atexit
import gc
import importlib
import io
import logging
import os
import sys
from collections.abc import Sequence
from types import ModuleType

from absl import flags

from spec_jax import __version__
from spec_jax.cli import gin_flags, output_files
from spec_jax.cli.help import format_flags
from spec_jax.cli.interrupts import Terminated, watch_for_interrupts
from spec_jax.cli.terminal import printable
from spec_jax.errors import DecodingError, InputError, TrainingError
from spec_jax.progress import AboveBars

COMMANDS = {
    "generate": "decode a prompt, standard input, or a file of prompts",
    "translate": "translate a document, subtitles or a column of a table",
    "transcribe": "turn audio or video files into text or subtitles, with Whisper",
    "infer": "run a gin-configured job, as t5x.infer does",
    "serve": "answer requests in the OpenAI protocol",
    "train": "make a draft for a target, from a file of prompts",
    "bench": "measure drafts against plain decoding",
    "plan": "estimate memory and speed-up on a TPU or a GPU, with no weights and no device",
    "checkup": "check and time this accelerator on random weights",
    "paper": "run the paper's Table 2",
    "peers": "measure against other decoders",
    "path": "print where a shipped gin file is",
    "demo": "show speculation at work on a few built-in prompts",
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if argv is None:  # The process is ours.
        watch_for_interrupts()
        # Importing JAX and tracing make millions of objects that stay. At Python's usual threshold
        # the collector scans them again and again, and once more at exit.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
        if isinstance(sys.stdout, io.TextIOWrapper):  # Whatever the locale, no text may be lost.
            encoding = None if sys.stdout.isatty() else "utf-8"
            sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")
    logger, handler = logging.getLogger("spec_jax"), AboveBars()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        with output_files.reserved:
            _dispatch(arguments)
    except (InputError, flags.Error) as error:
        return _fail(error, 2)
    except BrokenPipeError:  # Keeps Python from complaining when it flushes on the way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (DecodingError, TrainingError, OSError) as error:
        return _fail(error, 1)
    except KeyboardInterrupt as signal:
        return _fail("interrupted", 143 if isinstance(signal, Terminated) else 130)
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)
        logger.propagate = True
    return 0


def _dispatch(arguments: list[str]) -> None:
    name = arguments[0] if arguments else "--help"
    if name in ("--help", "-h", "help"):
        listing = "".join(f"  {command:12}{summary}\n" for command, summary in COMMANDS.items())
        print(
            f"usage: spec-jax COMMAND [flags]\n\n{listing}\n`spec-jax COMMAND --help` lists flags."
        )
    elif name == "--version":
        print(__version__)
    elif name in COMMANDS:
        _run(importlib.import_module(f"spec_jax.cli.{name}"), arguments)
    else:
        raise InputError(f"unknown command {name!r}; the commands are {', '.join(COMMANDS)}")


def _run(command: ModuleType, arguments: list[str]) -> None:
    values = flags.FlagValues()
    command.define_flags(values)
    flags.DEFINE_bool("help", False, "Show this.", flag_values=values, short_name="h")
    flags.DEFINE_bool("quiet", False, "Print only results and warnings.", flag_values=values)
    words = values([gin_flags.rewrite(argument) for argument in arguments])[1:]
    if values.help:
        print(command.__doc__)
        print(format_flags(values))
        return
    if values.quiet:
        logging.getLogger("spec_jax").setLevel(logging.WARNING)
    command.run(values, words)


def _fail(error: object, status: int) -> int:
    print("spec-jax:", printable(" ".join(str(error).split("\n"))), file=sys.stderr)
    return status
