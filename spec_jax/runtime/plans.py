"""What the scheduler is told, and the plans that it makes."""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from spec_jax.drafters.records import NO_DRAFT, Acceptance, Decision, DraftShape
from spec_jax.runtime.features import Features
from spec_jax.runtime.prefix_cache import WORTH_COMPILING
from spec_jax.runtime.requests import Prompt, Request, Update
from spec_jax.runtime.shapes import Shape


class Entry(NamedTuple):
    """A request in a session, with its progress."""

    handle: int
    request: Request
    prompt: Prompt  # The request's, which is made only once.
    group: Hashable = None  # Groups share the rows fairly.
    generated: int = 0
    rounds: int = 0  # These three are as in its last `Update`.
    drafted: int = 0
    alternatives: int = 0
    cached_tokens: int = 0  # Those of its prompt that came from the prefix cache.
    preempted_from: Shape | None = None  # The batch that it has left, and will return to.

    def after(self, update: Update) -> "Entry":
        return self._replace(
            generated=self.generated + len(update.tokens),
            rounds=update.rounds,
            drafted=update.drafted,
            alternatives=update.alternatives,
        )


Queue = Mapping[Hashable, Mapping[int, Entry]]  # For each group, its waiting entries by handle.


class BatchView(NamedTuple):
    """What the scheduler knows of a batch. With a shape alone, it is a new one."""

    shape: Shape
    running: Collection[Entry] = ()
    draft: DraftShape = NO_DRAFT  # As in its last plan.
    shareable: Collection[Prompt] = ()  # Prompts whose prefill is still there to be used again.
    partial: tuple[Prompt, int] | None = None  # A prompt, and how many of its tokens are prefilled.
    recent_load: float = 0  # The most rows that have been running lately.
    preempted: int = 0  # The requests that have left it for the time being.
    is_new: bool = True  # No request has joined it since its shape was chosen.


class History(NamedTuple):
    """What a session has seen so far."""

    acceptance: Acceptance = Acceptance()
    answers: int = 0  # Those that have finished.
    tokens: int = 0  # Theirs.


class PrefillPlan(NamedTuple):
    """One pass over prompts, and the requests that then take a row."""

    prompts: list[Prompt]  # Empty if `joining` share the last pass.
    joining: list[Entry]  # Requests with the same prompt share its prefill.
    rows: int = 0  # With `width`, the padded shape of the pass.
    width: int = 0
    fills: bool = False  # The pass is the whole batch's, so no row has to be copied.
    # Carry on with the one prompt, from where it was left or from the prefix cache: to its end if
    # requests are joining, and otherwise for `Traits.chunk_tokens` tokens.
    resumes: bool = False


class BatchPlan(NamedTuple):
    """What one batch does in a step, in this order."""

    shape: Shape
    preempting: Sequence[Entry]  # These give up their rows, and wait again.
    decision: Decision  # How much to guess.
    returning: Sequence[Entry]  # These were preempted, and get a row again.
    prefills: Sequence[PrefillPlan]
    rounds: int  # The most to run.
    min_running: int  # They end sooner once fewer rows than this are unfinished.

    @property
    def joining(self) -> list[Entry]:
        """All that get a row."""
        return [*self.returning, *(entry for each in self.prefills for entry in each.joining)]


class Assignment(NamedTuple):
    """A batch of the next step."""

    batch: BatchView  # Without the rows that are preempted.
    # The first entries that may join it: as many as it has free rows, or a refill's worth if that
    # is more.
    line: Sequence[Entry]
    preempting: Sequence[Entry] = ()


class Habits(NamedTuple):
    """How a session is scheduled. The defaults suit a file, and a server changes them all."""

    # Prompts are prefilled a little at a time between rounds, even if no request is `eager`.
    chunks_prefill: bool = False
    # The rounds end as soon as an answer does, and do not go on until a refill has its rows.
    reports_at_once: bool = False
    # The draft goes by the recent load, since clients come back and each start of it is a prefill.
    expects_recent_load: bool = False
    # Programs are few and listed beforehand: none prefills a whole batch, and γ has one value.
    compiled_ahead: bool = False
    least_cached: int = WORTH_COMPILING  # The fewest tokens for which the prefix cache is used.


class ShapePolicy(Protocol):
    """Which shapes the batches have, and so which programs are compiled."""

    batch_size: int  # The most requests in one batch.
    habits: Habits

    def check(self, request: Request) -> None:
        """Refuses a request that no batch could take."""

    def assign(self, line: Iterator[Entry], batches: Mapping[Shape, BatchView]) -> list[Assignment]:
        """Shares out the entries that are waiting, which come in the order of their turns."""

    def features(self, shape: Shape, requests: Sequence[Request]) -> Features:
        """Those of the loop for these running requests."""

    def may_skip_draft(self, shape: Shape) -> bool:
        """Whether the draft may be turned off in a batch of this shape."""

    def prompt_width(self, shape: Shape, tokens: int) -> int:
        """The padded width at which a prompt is prefilled for a batch of this shape."""

    def refill_rows(self, shape: Shape) -> int:
        """How many prompts are prefilled together. They wait until there are rows for them all."""
