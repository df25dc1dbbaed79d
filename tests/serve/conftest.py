import contextlib
import http.client
import json
import re
import time

import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from spec_jax import Decoder, Parts, TokenVerifier
from spec_jax.checkpoints.checkpoint import Checkpoint, Presets, load_model
from spec_jax.drafters.guess_source import GuessSource
from spec_jax.hardware.choice import choose_placement
from spec_jax.models.causal import CausalConfig
from spec_jax.runtime.engine import Engine
from spec_jax.runtime.prefix_cache import PrefixCache
from spec_jax.serve.options import ServeOptions
from spec_jax.serve.server import Server
from spec_jax.text.prompts import PromptEncoder
from spec_jax.text.tokenizer import JsonTokenizer
from tests import tiny

KEY = "a key for tests"
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
CONFIG = CausalConfig(257, 16, 2, 1, 8, 16, decoder_layers=1, context_length=4096)
TASKS = {
    "short": {"prefix": "say ", "max_new_tokens": 3},
    "long": {"max_length": 4000, "min_new_tokens": 3500},
}
OPTIONS = ServeOptions(
    port=0, batch_size=4, max_prompt_tokens=1000, max_new_tokens=3000, max_queue=24, num_beams="2"
)


def byte_decoder():
    """A random chat model whose tokens are bytes, with its own weights in int8 as its draft."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<end>"])
    tokenizer = JsonTokenizer("bytes", backend.to_str(), {"chat_template": TEMPLATE})
    tensors = {name: each.__array__() for name, each in tiny.random_tensors(CONFIG, 0).items()}
    checkpoint = Checkpoint("tiny", CONFIG, (256,), tensors.__getitem__)
    target, draft = (load_model(checkpoint, choose_placement(each)) for each in ("auto", "int8"))
    parts = Parts(target, GuessSource(draft).drafter(target, "auto"), TokenVerifier())
    presets = Presets(tasks=TASKS)
    return Decoder(
        Engine(parts, prefix_cache=PrefixCache(10**6, False)),
        PromptEncoder(tokenizer, 257, 4096),
        (256,),
        presets,
    )


class Client:
    def __init__(self, server):
        self.server, self.decoder = server, server.service.worker.decoder

    def send(self, body, route="/v1/completions", method="POST", key=KEY, headers=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.server.port, timeout=120)
        content = json.dumps(body) if isinstance(body, dict) else body
        connection.request(
            method, route, content, {"Authorization": f"Bearer {key}"} | (headers or {})
        )
        return connection

    def raw(self, *arguments, **keywords):
        with contextlib.closing(self.send(*arguments, **keywords)) as connection:
            response = connection.getresponse()
            return response, response.read().decode()

    def post(self, *arguments, **keywords):
        response, text = self.raw(*arguments, **keywords)
        return response.status, json.loads(text)

    def metric(self, name):
        text = self.raw(None, "/metrics", "GET")[1]
        found = re.search(rf"^{re.escape(name)} (\S+)$", text, re.MULTILINE)
        return float(found[1]) if found else 0.0

    def wait_for(self, name, value):
        for _ in range(3000):
            if self.metric(name) == value:
                return
            time.sleep(0.02)
        pytest.fail(f"{name} is {self.metric(name)}, not {value}")


@pytest.fixture(scope="session")
def client():
    with Server(byte_decoder, OPTIONS, "tiny", KEY).in_background() as server:
        yield Client(server)
