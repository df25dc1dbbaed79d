"""What a backend can do, and the sizes that suit it. Other code asks these, and not its type."""

import dataclasses
from typing import Literal

from spec_jax.hardware.costs import OPERATIONS_PER_LAYER, TYPICAL_ACCELERATOR, TYPICAL_CPU, Rates
from spec_jax.limits import MAX_PROMPT_TOKENS


@dataclasses.dataclass(frozen=True)
class Traits:
    """A new backend starts from one of the two sets below, and replaces what differs.

    Attributes:
        name: What reports call it.
        batch_invariant: A row gets the same bits in any block and any batch.
        skips_padding: Masked rows and cache slots take no time, and no memory until they are used.
        stores_scores: Attention holds its scores in an array, which takes memory.
        static_loops: A round must have no branch and no loop of unknown length, since each would
            wait for the host.
        on_host: Its memory is the host's own.
        packs_weights: It reads only matrices that its own `place_matrix` has made.
        fast_int8: A matrix in int8 is read sooner than a wider one.
        integer_products: A matrix in int8 is multiplied in integers, which has its own rate.
        offloads_to: Where weights can stay if they do not fit, or None.
        widest_block: The most tokens of a row that are worth scoring in one pass.
        bitwise_rows: The most rows for which a block that wide costs about as much as one token.
        drafting_batch: Above about this many rows, a plain step keeps the arithmetic units busy.
        full_batch: Above about this many rows, more no longer make a token cheaper.
        prefill_tokens: Likewise for the padded tokens of the prompts in one prefill.
        chunk_tokens: The prompt tokens to prefill between two rounds, while a stream is running.
        dispatch_rounds: Enough rounds to outweigh a dispatch, and few enough that Ctrl-C is heard.
        dispatch_bytes: Reading this many bytes of weights outweighs a dispatch.
        target_operations: Those that a layer of a target starts, one after another.
        typical_rates: For decisions that must be the same on every machine.
        timed_storage: How the matrices are held when the machine's own rates are measured.
    """

    name: str
    batch_invariant: bool
    skips_padding: bool
    stores_scores: bool
    static_loops: bool
    on_host: bool
    packs_weights: bool
    fast_int8: bool
    integer_products: bool
    offloads_to: Literal["disk", "host"] | None
    widest_block: int
    bitwise_rows: int
    drafting_batch: int
    full_batch: int
    prefill_tokens: int
    chunk_tokens: int
    dispatch_rounds: int
    dispatch_bytes: float
    target_operations: int
    typical_rates: Rates
    timed_storage: str

    @property
    def caches_whole_rows(self) -> bool:
        """Whether the prefix cache can take any row's keys and values, and at no great cost."""
        return self.batch_invariant and self.on_host


XLA_ON_CPU = Traits(
    name="xla",
    batch_invariant=False,
    skips_padding=False,
    stores_scores=True,
    static_loops=False,
    on_host=True,
    packs_weights=False,
    fast_int8=False,
    integer_products=False,
    offloads_to=None,
    widest_block=6,
    bitwise_rows=0,
    drafting_batch=8,
    full_batch=32,
    prefill_tokens=512,
    chunk_tokens=128,
    dispatch_rounds=8,
    dispatch_bytes=128e6,
    target_operations=OPERATIONS_PER_LAYER,
    typical_rates=TYPICAL_CPU,
    timed_storage="float32",
)
ACCELERATOR = dataclasses.replace(
    XLA_ON_CPU,
    static_loops=True,
    on_host=False,
    fast_int8=True,
    offloads_to="host",
    widest_block=16,  # The rows of a TPU's bfloat16 tile.
    drafting_batch=16,
    full_batch=128,
    prefill_tokens=MAX_PROMPT_TOKENS,
    chunk_tokens=512,
    dispatch_rounds=64,
    dispatch_bytes=8e9,
    target_operations=24,  # As compiled for an H100. A draft's products are joined and fused.
    typical_rates=TYPICAL_ACCELERATOR,
)
