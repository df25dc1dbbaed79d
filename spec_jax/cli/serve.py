"""usage: spec-jax serve --target=T [--draft=D] [--host=127.0.0.1] [--port=8000]

Serves the OpenAI protocol: completions, chats, transcriptions, translations and the list of models,
with /health and /metrics. If SPEC_JAX_API_KEY is set, clients must send it. SIGTERM finishes what
is in flight.
"""

import importlib.util
import os
import signal
from typing import TYPE_CHECKING

from absl import flags

from spec_jax.cli import common_flags
from spec_jax.cli.common_flags import LOADING, given
from spec_jax.errors import InputError
from spec_jax.loading.options import LoadOptions
from spec_jax.serve.options import API_KEY_VARIABLE, ServeOptions

if TYPE_CHECKING:
    from spec_jax import Decoder

SERVING = common_flags.flags_of(ServeOptions)


def define_flags(values: flags.FlagValues) -> None:
    common_flags.define(values, *LOADING)
    common_flags.define_each(values, SERVING)


def run(values: flags.FlagValues, words: list[str]) -> None:
    common_flags.refuse_words(words)
    if values.target is None:
        raise InputError("--target is required, as in --target=google-t5/t5-large")
    loading = LoadOptions(**given(values, *LOADING))
    options = ServeOptions(**given(values, *SERVING))
    if (api_key := os.environ.get(API_KEY_VARIABLE)) == "":
        raise InputError(f"{API_KEY_VARIABLE} is empty; set it to a key, or unset it")
    check_extra()

    from spec_jax.loading.loader import Loader
    from spec_jax.serve.server import Server

    def load() -> "Decoder":
        loader = Loader.of(loading)
        loader.options_of({})  # Names the checkpoint's settings that a request must ask for.
        return loader.load()

    server = Server(load, options, options.model_name or values.target, api_key)
    # uvicorn sends itself the signal again once it has shut down, and that is no failure.
    signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    server.serve_forever()
    if server.is_working:  # A download or a compilation cannot be interrupted.
        os._exit(0)


def check_extra() -> None:
    if not all(map(importlib.util.find_spec, ("fastapi", "uvicorn", "prometheus_client"))):
        raise InputError('the server needs its extra: pip install ".[serve]"')
