"""What /metrics reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from spec_jax.text.result import Stats

SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
TOKENS = (1, 1.5, 2, 3, 4, 6, 8, 12, 16, 32)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, "spec_jax", registry=registry)

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(name, meaning, (), "spec_jax", registry=registry)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...] = SECONDS) -> Histogram:
            return Histogram(name, meaning, (), "spec_jax", registry=registry, buckets=buckets)

        self.requests = counter("requests", "Finished, abandoned, failed or refused.", "outcome")
        self.prompt_tokens = counter("prompt_tokens", "In the prompts of finished answers.")
        self.tokens = counter("tokens", "In finished answers.")
        self.rounds = counter("rounds", "Passes of the target, counted for each finished answer.")
        self.tokens_per_round = histogram("tokens_per_round", "Of each answer.", TOKENS)
        self.queue_depth = gauge("queue_depth", "Answers that are waiting for a row.")
        self.running = gauge("running", "Answers that have a row.")
        self.programs_pending = gauge("programs_pending", "Those still to be compiled or loaded.")
        self.first_token_seconds = histogram("first_token_seconds", "From a request's arrival.")
        self.request_seconds = histogram("request_seconds", "From its arrival to its last token.")

    def count_answer(self, prompt_tokens: int, stats: Stats) -> None:
        self.prompt_tokens.inc(prompt_tokens)
        self.tokens.inc(stats.tokens)
        self.rounds.inc(stats.rounds)
        self.tokens_per_round.observe(stats.tokens_per_round)
