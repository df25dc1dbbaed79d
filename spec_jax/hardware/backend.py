"""The few heavy operations that models are made of. XLA does them anywhere, the kernel on a CPU."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt8

from spec_jax.hardware.traits import Traits

Activation = Literal["none", "relu", "gelu", "silu", "exact_gelu"]  # "gelu" is the tanh form.
# float16 is never asked for. The kernel holds a matrix in it if that loses no bit.
Storage = Literal["float32", "bfloat16", "int8", "float16"]
STORAGE_BYTES = {"float32": 4, "bfloat16": 2, "int8": 1, "float16": 2}
Split = Literal["inputs", "outputs"] | None  # The side of a matrix that devices may share out.
Matrix = Any  # An array, or what a backend's `place_matrix` made of one.
Rows = Float[Array, "batch width features"]


class Projection(NamedTuple):
    matrix: Matrix  # [in, out]
    bias: Float[Array, " out"] | None = None
    transposed: bool = False  # An embedding table, [out, in].


class Norm(NamedTuple):
    """RMS normalisation or, with a bias, layer normalisation, which also subtracts the mean."""

    scale: Float[Array, " features"]
    epsilon: float
    bias: Float[Array, " features"] | None = None


class KeyValues(NamedTuple):
    keys: Float[Array, "batch heads slots size"]
    values: Float[Array, "batch heads slots size"]

    def keys_of(self, row: int, heads: Sequence[int]) -> Float[Array, "heads slots size"]:
        """In float32, however the backend holds them."""
        return self.keys[row, list(heads)].astype("float32")


class RowCopies(NamedTuple):
    """Rows to copy from one batch's state to another's. Only the first `used` entries count."""

    sources: Int[Array, " entries"]
    destinations: Int[Array, " entries"]
    slots: Int[Array, " entries"]  # How many slots of each row's caches are in use.
    used: Int[Array, ""]


class RelativeBias(NamedTuple):
    table: Float[Array, "heads buckets"]
    buckets: UInt8[Array, "batch width slots"]


class Backend(Protocol):
    """Activations are float32 on the way in and out, however the weights are held.

    A backend is a frozen dataclass, and `choice.choose_placement` picks one for the machine. It
    must be defined in this package for its programs to be kept without tracing. A new one can leave
    `blank_rows` and `copy_rows` to `XlaBackend`, and set `Traits.offloads_to` to None.
    """

    @property
    def traits(self) -> Traits:
        """All that other code may ask about it."""

    def on_one_device(self) -> "Backend":
        """The same backend with no mesh, for measuring the machine's rates."""

    def place_matrix(
        self, matrix: np.ndarray, storage: Storage, transposed: bool, split: Split = None
    ) -> Matrix:
        """Puts weights where, and in the layout in which, this backend reads them."""

    def embed(self, table: Matrix, ids: Int[Array, "batch width"]) -> Rows: ...

    def project(
        self,
        x: Rows,
        live: Bool[Array, "batch width"],
        projections: Sequence[Projection],
        *,
        norm: Norm | None = None,
        activation: Activation = "none",
        residual: Rows | None = None,
    ) -> Sequence[Rows]:
        """norm(x) · matrix + bias, for each projection. Rows that are not live may be skipped.

        The first result also gets the activation, and then the residual.
        """

    def normalize(self, x: Array, norm: Norm) -> Array:
        """Along the last axis, where no projection follows."""

    def new_caches(self, layers: int, shape: tuple[int, int, int, int]) -> list[KeyValues]:
        """Caches whose slots must be written before they, or any later slot, are attended to."""

    def blank_rows(self, shapes: Any) -> Any:
        """A batch's state whose rows hold nothing yet, from a pytree of ShapeDtypeStructs."""

    def copy_rows(self, state: Any, source: Any, copies: RowCopies) -> Any:
        """`state`, with some rows from `source`, whose arrays may be narrower."""

    def write(
        self, cache: KeyValues, keys: Rows, values: Rows, start: Int[Array, " batch"]
    ) -> KeyValues: ...

    def after(self, cache: KeyValues, x: Array) -> Array:
        """`x` itself. A backend may hold back what uses the result until `cache` is written."""

    def attend(
        self,
        queries: Rows,
        cache: KeyValues,
        mask: Bool[Array, "batch *width slots"],
        bias: RelativeBias | None = None,
        scale: float = 1.0,
        recent: Int[Array, "batch width recent"] | None = None,
    ) -> Rows:
        """Attention. If the cache has fewer heads than the queries, neighbours share one.

        A mask of [batch, slots] is an encoder's: the queries are the cache's own tokens, which come
        first in each row and all see one another. It takes no bias.

        `recent` names some of the slots that each query sees, and is padded with one that it does
        not. The result's bits then depend on their order in it, and not on where they lie.
        """
