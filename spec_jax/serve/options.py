"""The server's own options. Importing this imports neither JAX nor the `serve` extra."""

import dataclasses
import re
from typing import Annotated

from spec_jax.declarations import Declared
from spec_jax.errors import InputError
from spec_jax.limits import MAX_BATCH_SIZE, MAX_NEW_TOKENS, MAX_PROMPT_TOKENS, whole
from spec_jax.runtime.options import RowOptions
from spec_jax.runtime.shapes import BeamKind

API_KEY_VARIABLE = "SPEC_JAX_API_KEY"
MAX_BODY_BYTES = 1_000_000
MAX_UPLOAD_BYTES = 26_214_400  # OpenAI's own 25 MiB.
MAX_AUDIO_SECONDS = 3600
MAX_UPLOADS, RECORDINGS_AT_ONCE = 16, 4  # Those held, and those of them that are being decoded.
MAX_NESTING = 32  # Of the lists and objects in a body.
MAX_STOPS = 16
MAX_RANKED_CHOICES = 2048  # For all of a request's prompts. Each is scored in a row of its own.
MAX_BEAM_KINDS = 4  # Each has a batch, and about 30 programs that stay in memory.


@dataclasses.dataclass(frozen=True)
class ServeOptions(Declared):
    host: Annotated[str, "The address to listen on."] = "127.0.0.1"
    port: Annotated[int, "With 0, any free one.", whole(0, 65535)] = 8000
    model_name: Annotated[str | None, "What clients call the model. By default, --target."] = None
    batch_size: Annotated[int, "The most answers to decode at once.", whole(1, MAX_BATCH_SIZE)] = 16
    max_prompt_tokens: Annotated[
        int | None, "The longest prompt. [by the model and the memory]", whole(1, MAX_PROMPT_TOKENS)
    ] = None
    max_new_tokens: Annotated[
        int | None, "The longest answer. [likewise]", whole(1, MAX_NEW_TOKENS)
    ] = None
    max_queue: Annotated[
        int, "The most answers that may be waiting or running.", whole(1, 1_000_000)
    ] = 256
    num_beams: Annotated[
        str | None, "Those that requests may ask for, as in 2,4, or none. [4 with an encoder]"
    ] = None
    beam_rules: Annotated[str, "Whose beam search that is: transformers or t5x."] = "transformers"
    allowed_hosts: Annotated[str, "This server's other names, as in a.example,b.example, or *."] = (
        ""
    )
    allowed_origins: Annotated[str, "Pages that may call it, as in https://a.example, or *."] = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.host:  # To a socket, that would mean every address.
            raise InputError("host is empty; give an address, such as 127.0.0.1 or 0.0.0.0")
        if len(self.beam_kinds) > MAX_BEAM_KINDS:
            raise InputError(f"num_beams may list at most {MAX_BEAM_KINDS} numbers")
        for origin in self.origins:
            if not re.fullmatch(r"\*|[\w+.-]+://[^/*]+", origin):
                raise InputError(f"an origin is * or like http://localhost:3000, not {origin!r}")
        for host in self.hosts:
            if not re.fullmatch(r"\*|[^/*]+", host):
                raise InputError(f"an allowed host is * or a name like a.example, not {host!r}")

    @property
    def hosts(self) -> list[str]:
        return _items(self.allowed_hosts)

    @property
    def origins(self) -> list[str]:
        return [origin.removesuffix("/") for origin in _items(self.allowed_origins)]

    @property
    def beam_kinds(self) -> list[BeamKind]:
        sizes = [size for size in _items(self.num_beams or "") if size != "none"]
        if not all(size.isdecimal() for size in sizes):
            raise InputError(f"num_beams is none or numbers, as in 2,4, not {self.num_beams!r}")
        kinds = (RowOptions(num_beams=int(n), beam_rules=self.beam_rules).beams for n in sizes)
        return sorted({kind for kind in kinds if kind})


def _items(listed: str) -> list[str]:
    return [item.strip().lower() for item in listed.split(",") if item.strip()]
