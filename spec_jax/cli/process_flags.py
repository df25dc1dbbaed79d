"""Joins a process to the others that share its mesh."""

from absl import flags

from spec_jax.errors import InputError


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_string("coordinator", None, "HOST:PORT of process 0.", flag_values=values)
    flags.DEFINE_integer("num_processes", None, "How many share the mesh.", flag_values=values)
    flags.DEFINE_integer("process_id", None, "Which of them this is.", flag_values=values)


def join(values: flags.FlagValues) -> None:
    address, count, index = cluster = (values.coordinator, values.num_processes, values.process_id)
    if cluster == (None, None, None):
        return
    if None in cluster or not 0 <= index < count or values.mesh is None:
        raise InputError(
            "several processes need --mesh, --coordinator, --num_processes, "
            "and a --process_id from 0 to one less than that"
        )
    import jax

    # Detection would ask a cloud's metadata server for what the flags have already said.
    jax.distributed.initialize(
        address,
        count,
        index,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
