"""Keeps the most recently used compiled programs, and lets the others go.

`jax.jit` keeps every program that it compiles. Each takes tens of megabytes and hundreds of memory
maps, and Linux allows a process only so many maps.
"""

import collections
import threading
from collections.abc import Callable, Hashable
from typing import Any

import jax

MOST_PROGRAMS = 160

_programs: collections.OrderedDict[Hashable, Callable[..., Any]] = collections.OrderedDict()
_lock = threading.Lock()


def program(function: Callable[..., Any], key: Hashable, **jit_options: Any) -> Callable[..., Any]:
    """`jax.jit(function, **jit_options)`, shared by all who ask with an equal `key`.

    The key should tell apart whatever makes JAX compile again, so that it has just one program.
    """
    with _lock:
        if (function, key) not in _programs:
            # JAX files its programs under the function, and frees them when that is collected.
            def disposable(*arguments: Any) -> Any:
                return function(*arguments)

            disposable.__name__ = function.__name__
            _programs[function, key] = jax.jit(disposable, **jit_options)
        _programs.move_to_end((function, key))
        if len(_programs) > MOST_PROGRAMS:
            _programs.popitem(last=False)
        return _programs[function, key]
