"""Joins a process to the others that share its mesh."""

import atexit
import contextlib
import os
import sys
from collections.abc import Iterator

from absl import flags

from spec_jax.errors import DecodingError, InputError


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_string("coordinator", None, "HOST:PORT of process 0.", flag_values=values)
    flags.DEFINE_integer("num_processes", None, "How many share the mesh.", flag_values=values)
    flags.DEFINE_integer("process_id", None, "Which of them this is.", flag_values=values)
    find = "Ask a Cloud TPU's metadata server for the three flags above."
    flags.DEFINE_bool("find_hosts", False, find, flag_values=values)


@contextlib.contextmanager
def joined(values: flags.FlagValues, mesh: object) -> Iterator[None]:
    """Runs the block as one process of several, if the flags say so. `mesh` is as for `load`."""
    address, count, index = cluster = (values.coordinator, values.num_processes, values.process_id)
    is_named = cluster != (None, None, None)
    if not is_named and not values.find_hosts:
        yield
        return
    if is_named and values.find_hosts:
        raise InputError("--find_hosts finds the processes; leave --coordinator and its flags out")
    if mesh is None or (is_named and (None in cluster or not 0 <= index < count)):
        raise InputError(
            "several processes need --mesh, and either --find_hosts or --coordinator, "
            "--num_processes, and a --process_id from 0 to one less than that"
        )
    import jax

    if is_named:  # Detection would ask a cloud's metadata server for what the flags have said.
        jax.distributed.initialize(
            *cluster, cluster_detection_method="deactivate", coordinator_bind_address=address
        )
    else:
        try:
            jax.distributed.initialize()
        except ValueError as error:
            raise InputError(f"--find_hosts found no cluster ({error})") from None
    try:
        yield
    except BaseException as error:
        # As it exits, JAX waits for the other processes, which may be dead or waiting for this one.
        atexit.register(_leave, 2 if isinstance(error, InputError) else 1)
        if isinstance(error, jax.errors.JaxRuntimeError):
            raise DecodingError(
                f"this process or another of the mesh failed; start them all again ({error})"
            ) from error
        raise


def _leave(status: int) -> None:
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    os._exit(status)
