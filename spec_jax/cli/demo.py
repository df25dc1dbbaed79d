"""usage: spec-jax demo [--target=T --draft=D] ["prompt" ...]

Decodes a few prompts with and without the draft, and compares the text and the speed.
"""

from typing import Any

from absl import flags

from spec_jax.cli import common_flags
from spec_jax.cli.common_flags import LOADING, given
from spec_jax.cli.terminal import printable, show_rounds
from spec_jax.errors import DecodingError
from spec_jax.loading.options import LoadOptions

MODELS: dict[str, Any] = {"target": "google-t5/t5-large", "draft": "google-t5/t5-small"}
PROMPTS = [
    "translate English to German: The night train to Vienna was late again, so we drank coffee "
    "at the station and talked about our plans for the summer.",
    "translate English to German: The city wants to plant two thousand trees along the river, "
    "but the council has not yet decided who will pay for them.",
    "translate English to French: My neighbour repairs old bicycles in his garage and gives "
    "them to children who cannot afford one.",
    "summarize: The public library will stay open until midnight during the exam period, the "
    "mayor said on Monday. Students had complained that there were too few quiet places to work "
    "in the evening. The longer hours will cost the town about 40,000 euros, which will come from "
    "the culture budget. If enough people come, the change will be made permanent next year.",
]


def define_flags(values: flags.FlagValues) -> None:
    common_flags.define(values, *LOADING, "max_new_tokens")


def run(values: flags.FlagValues, words: list[str]) -> None:
    from spec_jax.bench.loop_cases import Timing, time_batches
    from spec_jax.checkpoints.repository import Commits
    from spec_jax.loading.loader import Loader
    from spec_jax.runtime.requests import Request
    from spec_jax.text.options import Options

    arguments, options = MODELS | given(values, *LOADING), given(values, "max_new_tokens")
    checked = Options.from_keywords(options)
    arguments["prefix_cache"] = 0  # Or a prompt that is decoded twice would be read only once.
    loading, commits = LoadOptions(**arguments), Commits()
    with commits.in_use():
        _announce_download(loading)
    fast = Loader.of(loading, commits).load()
    engines = {"plain": fast.without_draft().engine, "speculative": fast.engine}
    prompts = words or PROMPTS

    plain_sum, fast_sum = Timing(), Timing()
    for prompt in prompts:
        print(f"\n> {printable(prompt)}")
        result = fast.generate(prompt, record_rounds=True, **options)
        show_rounds(result.rounds)
        batches = [[Request(fast.encode(prompt), checked)]]
        cases = {name: (engine, batches) for name, engine in engines.items()}
        (slow,), (quick,) = time_batches(cases, fast.end_tokens, progress=False).values()
        plain_sum, fast_sum = plain_sum + slow, fast_sum + quick
        print(
            f"  {'identical' if slow.tokens == quick.tokens else 'DIFFERENT'}; "
            f"{slow.total:.2f} s plain, {quick.total:.2f} s speculative, "
            f"{result.stats.tokens_per_round:.1f} tokens a round"
        )

    speeds = [1 / each.decoding_per_token for each in (plain_sum, fast_sum)]
    print(f"\nPlain decoding:       {speeds[0]:6.1f} tokens/s")
    print(f"Speculative decoding: {speeds[1]:6.1f} tokens/s, {speeds[1] / speeds[0]:.2f}× as fast")
    print(f"With the time to read the prompts: {plain_sum.total / fast_sum.total:.2f}× as fast")
    if plain_sum.tokens != fast_sum.tokens:
        raise DecodingError("the outputs differ; only float32 arithmetic rules that out")
    print(f"All {len(prompts)} outputs are identical.")


def _announce_download(options: LoadOptions) -> None:
    from spec_jax.checkpoints.formats import locate
    from spec_jax.checkpoints.trained import is_trained
    from spec_jax.loading.drafts import weights_name

    draft = None if options.has_auto_draft else weights_name(options.draft)
    for name, revision, subfolder in [
        (str(options.target), options.revision, options.subfolder),
        (draft, options.draft_revision, options.draft_subfolder),
    ]:
        if name and not is_trained(name):
            size = locate(name, revision, subfolder).download_size()
            print(
                f"{name}: {f'{size / 1e9:.2f} GB' if size else 'nothing'} to download", flush=True
            )
