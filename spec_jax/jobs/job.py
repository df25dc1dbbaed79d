"""What every decoding command has, whether or not it can be resumed: its models, and its end."""

import functools
import logging

from spec_jax.loading.loader import Loader
from spec_jax.text.decoder import Decoder
from spec_jax.text.result import Stats

log = logging.getLogger(__name__)


class Job:
    """Loads its models when they are first needed.

    Attributes:
        loader: The models.
        stats: The job adds those of each answer.
    """

    def __init__(self, loader: Loader) -> None:
        self.loader, self.stats = loader, Stats()

    @functools.cached_property
    def decoder(self) -> Decoder:
        return self.loader.load()

    @property
    def is_loaded(self) -> bool:
        return "decoder" in vars(self)

    def end(self) -> None:
        """Says what was decoded, and what the draft did. Every decoding command ends here."""
        if not self.is_loaded:  # An earlier run had done it all.
            return
        stats = self.stats
        if stats.drafted:
            log.info(
                "%d tokens in %d rounds (%.1f a round); %d of %d guesses accepted",
                *(
                    stats.tokens,
                    stats.rounds,
                    stats.tokens_per_round,
                    stats.accepted,
                    stats.drafted,
                ),
            )
        else:
            log.info("%d tokens", stats.tokens)
        log.info("%s", self.decoder.draft_summary())
