"""Cases that time the server on loopback, with and without its draft, against `generate`."""

import contextlib
import functools
import http.client
import json
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from spec_jax.bench.whole_jobs import Jobs, Prompts
from spec_jax.errors import InputError
from spec_jax.serve.bodies import EXTRA_FIELDS
from spec_jax.serve.options import ServeOptions
from spec_jax.serve.server import Server
from spec_jax.text.decoder import Decoder
from spec_jax.text.options import Options
from spec_jax.text.result import Result, Stats

APPLIED = {"prompt_prefix", "truncate_to", "task", "generation_config"}  # To ids and options.


@contextlib.contextmanager
def server_jobs(
    decoder: Decoder, prompts: Prompts, options: Options, clients: Sequence[int]
) -> Iterator[Jobs]:
    """For each number of clients, each of which sends a prompt as soon as its last is answered.

    One client is compared with `generate` on one prompt at a time, and more with a whole file.
    """
    fields = {name: getattr(options, name) for name in EXTRA_FIELDS - APPLIED}
    fields |= {"max_tokens": options.max_new_tokens, "n": options.num_return_sequences}
    serving = ServeOptions(port=0, num_beams=str(options.num_beams), beam_rules=options.beam_rules)

    # Several clients keep the server busy throughout, so a whole pass is then one turn.
    def generate(count: int) -> Iterable[tuple[int, Result]]:
        size = 1 if count == 1 else None
        results = decoder.as_finished(prompts, options, size, [0] * len(prompts))
        return results if count == 1 else list(results)

    def send(port: int, count: int) -> Iterable[tuple[int, Result]]:
        ask = functools.partial(_ask, port, fields)
        if count == 1:
            return enumerate(map(ask, prompts))
        with ThreadPoolExecutor(count) as threads:
            return list(enumerate(threads.map(ask, prompts)))

    with contextlib.ExitStack() as stack:
        ports = {}
        for name, each in {"server, no draft": decoder.without_draft(), "server": decoder}.items():
            server = Server(functools.partial(lambda loaded: loaded, each), serving, "model")
            ports[name] = stack.enter_context(server.in_background()).port
        yield {
            f"{count} client(s)": {"generate": functools.partial(generate, count)}
            | {name: functools.partial(send, port, count) for name, port in ports.items()}
            for count in clients
        }


def _ask(port: int, fields: dict[str, Any], prompt: Sequence[int]) -> Result:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(fields | {"prompt": prompt}))
        reply = json.load(connection.getresponse())
    if "error" in reply:
        raise InputError(f"the server answered: {reply['error']['message']}")
    choice = reply["choices"][0]
    own = choice["spec_jax"]
    stats = Stats(**{k: v for k, v in own["stats"].items() if k in Stats.__dataclass_fields__})
    return Result(
        choice["text"], own["tokens"], choice["finish_reason"], stats, [], [], own["seed"]
    )
