"""The shape of a draft head."""

import dataclasses
import re

from spec_jax.models.config import Config, Shapes

# The head takes these from the target as they are, or has no use for them.
BORROWED = re.compile(r"logits_dense|position_embedder|encoder_decoder_attention/(key|value)")


@dataclasses.dataclass(frozen=True)
class HeadConfig:
    """With no layers and rank 0, this is Medusa."""

    target: Config
    sources: tuple[int, ...]  # The target's layer that each began as, and reads the prompt through.
    taps: tuple[int, ...]  # The target's layers whose outputs are its context.
    block: int  # Tokens proposed in a pass.
    rank: int  # Of the bias from the previous token.
    shortlist: int | None  # It proposes only this many tokens, through a matrix of its own.

    @property
    def stack(self) -> Config:
        return dataclasses.replace(self.target, decoder_layers=len(self.sources))

    @property
    def choices(self) -> int:
        return self.shortlist or self.target.vocab_size

    def inherited(self) -> dict[str, str]:
        """For each parameter that begins as a copy, the target's name for it."""
        return {
            name: re.sub(r"(?<=layers_)\d+", lambda index: str(self.sources[int(index[0])]), name)
            for name in self.stack.parameter_shapes()
            if name.startswith("decoder/") and not BORROWED.search(name)
        }

    def parameter_shapes(self) -> Shapes:
        """Those under `fixed` are not trained."""
        width, theirs = self.target.width, self.target.parameter_shapes()
        tapped = len(self.taps) * width
        shapes = {name: theirs[source] for name, source in self.inherited().items()} | {
            "fixed/taps/mean": (tapped,),
            "fixed/taps/spread": (tapped,),
            "fixed/stream/mean": (width,),
            "fixed/stream/spread": (width,),
            "context/kernel": (tapped, width),
            "slots/kernel": (width, self.block * width),
            "masks/table": (self.block, width),
            "confidence/weights": (width + self.rank + 1,),
            "confidence/bias": (self.block,),
        }
        if self.sources:
            shapes["token/kernel"] = (width, width)
        if self.rank:
            shapes["previous/embedding"] = (self.target.vocab_size, self.rank)
            shapes["previous_out/kernel"] = (self.rank, self.choices)
        if self.shortlist:
            shapes["fixed/output/kernel"] = (width, self.shortlist)
        return shapes
