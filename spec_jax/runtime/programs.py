"""Compiles a session's programs: each once, several side by side, and ahead of time if asked.

A `Program` is a small frozen record of all that its compilation depends on, beside the engine. So
programs can be listed, compared and named before any of them exists.
"""

import abc
import collections
import contextlib
import dataclasses
import functools
import logging
import secrets
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from typing import Any

import jax

from spec_jax.hardware import host
from spec_jax.hardware.mesh import sharding
from spec_jax.progress import waiting
from spec_jax.runtime import program_store
from spec_jax.runtime.engine import Engine

log = logging.getLogger(__name__)

# A program takes tens of megabytes and hundreds of memory maps, and Linux allows a process only so
# many maps. So the least recently used ones are let go.
MOST_PROGRAMS = 160
MOST_AT_ONCE = 4  # XLA uses several threads for each, and each takes memory.
# Settings that a caller may change for one call, and which change what is compiled.
TRACED_SETTINGS = (
    *("jax_default_matmul_precision", "jax_enable_x64", "jax_default_device"),
    "jax_threefry_partitionable",
)

_recent = collections.OrderedDict[Hashable, Future[Any]]()
_lock = threading.Lock()
_starting = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Program(abc.ABC):
    """One variant of something that runs on the device. Its fields are all static."""

    @abc.abstractmethod
    def function(self, engine: Engine) -> Callable[..., Any]:
        """What is traced. It takes the engine's `Parts` and then the `arguments`.

        It must use the weights only through that first argument, and never `engine.parts`.
        """

    @abc.abstractmethod
    def arguments(self, engine: Engine) -> tuple[Any, ...]:
        """Arrays or ShapeDtypeStructs like those of every call."""

    @abc.abstractmethod
    def __str__(self) -> str:
        """What it is for, to follow the words "the program for" in a message."""

    def donates(self, engine: Engine) -> bool:
        """Whether a call uses up its first argument, so that the result can take its memory."""
        return False

    def run(self, engine: Engine, *arguments: Any) -> Any:
        """Compiles it, if that is still to do, and calls it."""
        (compiled,) = prepare(engine, [self])
        return compiled(engine.weights, *arguments)

    def lower(self, engine: Engine) -> jax.stages.Lowered:
        function, arguments = _on_weights(self, engine), self.arguments(engine)
        options: dict[str, Any] = {"donate_argnums": 1 if self.donates(engine) else ()}
        if engine.mesh is not None:
            results = laid_out(jax.eval_shape(function, engine.weights, *arguments), engine)
            options["out_shardings"] = jax.tree.map(lambda each: each.sharding, results)
        return jax.jit(function, **options).lower(engine.weights, *arguments)


def prepare(
    engine: Engine, programs: Iterable[Program], quietly: bool = False, pin: bool = False
) -> list[Any]:
    """Returns the compiled programs. Those that are neither in memory nor on disk are compiled.

    Tracing holds Python's lock and compiling does not. So this thread traces one program after
    another, while other threads compile them.

    Args:
        engine: The models.
        programs: Those that are wanted.
        quietly: Show no progress, because nobody is waiting.
        pin: Keep them in memory for as long as the engine lasts, as a server must.
    """
    futures: dict[Program, Future[Any]] = {}
    with _claiming(engine) as claim, contextlib.ExitStack() as stack:
        new = []
        for program in dict.fromkeys(programs):
            futures[program], is_new = claim(program)
            new += [program] * is_new
        if not all(future.done() for future in futures.values()):
            purpose = f"Preparing the program for {list(futures)[-1]}"
            step = stack.enter_context(waiting(purpose, len(futures), hidden=quietly))
            with _starting:
                _start_compiler()
            threads = ThreadPoolExecutor(min(host.thread_count() + 1, MOST_AT_ONCE))
            stack.callback(threads.shutdown, cancel_futures=True)
            for future in futures.values():
                future.add_done_callback(lambda _: step())
            for program in new:
                threads.submit(_settle, futures[program], _load_or_lower(program, engine))
        compiled = [future.result() for future in futures.values()]
    if pin:
        engine.pinned_programs |= {_key(engine, each): futures[each] for each in futures}
    return compiled


def result_shapes(engine: Engine, program: Program) -> Any:
    """What the program returns, with a ShapeDtypeStruct for each array. Nothing is compiled."""
    with _claiming(engine) as claim:
        future, is_new = claim(subject := (program, "shapes"))
        if is_new:
            name = program_store.name_of((engine.signature, subject))
            if (shapes := program_store.read(name)) is None:
                function, arguments = _on_weights(program, engine), program.arguments(engine)
                traced = jax.eval_shape(function, engine.weights, *arguments)
                shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), traced)
                program_store.write(name, shapes)
            future.set_result(shapes)
    return laid_out(future.result(), engine)


def laid_out(shapes: Any, engine: Engine) -> Any:
    """ShapeDtypeStructs, with the layout that arrays have between programs.

    Rows are split along the mesh's `data` axis, and the heads of the target's cache along `model`.
    A compiled program takes only the layout that it was compiled for, so every program keeps to it.
    """
    if engine.mesh is None:
        return shapes

    def like(path: tuple[Any, ...], leaf: Any) -> jax.ShapeDtypeStruct:
        names = {getattr(key, "name", None) for key in path}
        has_rows = leaf.ndim > 0 and leaf.shape[0] % engine.data_shares == 0
        axes = ["data" if has_rows else None] * (leaf.ndim > 0)
        if names & {"keys", "values"} and not names & {"draft", "draft_state"}:
            axes.append("model")
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding(engine.mesh, *axes))

    return jax.tree.map_with_path(like, shapes)


def _on_weights(program: Program, engine: Engine) -> Callable[..., Any]:
    """A flat list of weights is quicker to pass than `Parts`, and can be described on disk."""
    function, structure = program.function(engine), engine.structure

    def on_weights(weights: list[Any], *arguments: Any) -> Any:
        return function(jax.tree.unflatten(structure, weights), *arguments)

    on_weights.__name__ = type(program).__name__  # For profiles, and JAX's own messages.
    return on_weights


@functools.cache
def _start_compiler() -> None:
    """Compiles a trivial program, before any other is compiled or loaded.

    A process's first compilation for a CPU sets LLVM's global options. jaxlib 0.12 can crash if
    another thread is loading a program at that moment.
    """
    if jax.default_backend() == "cpu":
        # The constant is random, so that JAX cannot find the program in its cache instead.
        jax.jit(lambda: secrets.randbits(31)).lower().compile()


def _load_or_lower(program: Program, engine: Engine) -> Callable[[], Any]:
    """Does the part of the work that is Python's, and returns a function that does the rest."""
    name = program_store.name_of((engine.signature, program))
    if (stored := program_store.load_program(name)) is not None:
        return lambda: stored
    log.debug("Compiling the program for %s", program)
    lowered = program.lower(engine)
    text = lowered.as_text()
    if "callback" in text:  # It holds the address of a Python function in this process.
        return lowered.compile
    if name is None:  # It has code of the caller's own, which only tracing can tell apart.
        trees = lowered.in_tree, lowered.out_tree
        name = program_store.name_of((text, *map(str, trees), engine.signature[1:]))
        if (stored := program_store.load_program(name)) is not None:
            return lambda: stored
    return functools.partial(program_store.compile_and_keep, name, lowered)


def _key(engine: Engine, subject: Hashable) -> Hashable:
    return (
        engine.signature,
        subject,
        *(getattr(jax.config, name) for name in TRACED_SETTINGS),
        jax.config.read("jax_disable_most_optimizations"),
    )


@contextlib.contextmanager
def _claiming(engine: Engine) -> Iterator[Callable[[Hashable], tuple[Future[Any], bool]]]:
    """Yields a function that gives the future for a subject, and whether that future is new.

    The block must settle each new one. If it fails or is interrupted, those without a result are
    dropped, so that no other thread waits for ever and a later call tries again.
    """
    claimed: dict[Hashable, Future[Any]] = {}

    def claim(subject: Hashable) -> tuple[Future[Any], bool]:
        if (future := engine.pinned_programs.get(key := _key(engine, subject))) is not None:
            return future, False
        with _lock:
            if (future := _recent.get(key)) is not None:
                _recent.move_to_end(key)
                return future, False
            future = claimed[key] = _recent[key] = Future()
            if len(_recent) > MOST_PROGRAMS:
                _recent.popitem(last=False)
            return future, True

    try:
        yield claim
    except BaseException as error:
        for key, future in claimed.items():
            with contextlib.suppress(InvalidStateError):  # It has been settled.
                future.set_exception(error)
            if future.exception():
                with _lock:
                    _recent.pop(key, None)
        raise


def _settle(future: Future[Any], work: Callable[[], Any]) -> None:
    with contextlib.suppress(InvalidStateError):  # Its caller was interrupted, and has gone.
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)
