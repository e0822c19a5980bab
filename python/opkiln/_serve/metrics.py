"""What /metrics reports, in Prometheus's format."""

from collections.abc import Callable, Iterator

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from opkiln._text.scheduler import Scheduler

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)


class Metrics:
    def __init__(self, scheduler: Scheduler, count_held: Callable[[], int]) -> None:
        self._scheduler, self._count_held = scheduler, count_held
        self._registry = registry = prometheus_client.CollectorRegistry()
        registry.register(self)
        prometheus_client.ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> prometheus_client.Counter:
            return prometheus_client.Counter(f"opkiln_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str) -> prometheus_client.Histogram:
            return prometheus_client.Histogram(
                f"opkiln_{name}", meaning, buckets=_SECONDS, registry=registry
            )

        self.requests = counter("requests", "Requests, by their HTTP status.", "status")
        self.prompt_tokens = counter("prompt_tokens", "Tokens of prompts.")
        self.cached_tokens = counter("cached_prompt_tokens", "Those that were not computed again.")
        self.generated_tokens = counter("generated_tokens", "Tokens of answers.")
        self.first_token = histogram("first_token_seconds", "From a request to its first token.")
        self.duration = histogram("request_seconds", "From a request to its last token.")

    def collect(self) -> Iterator[Metric]:
        scheduler = self._scheduler
        running, waiting = scheduler.counts()
        for name, meaning, value in (
            ("answers_running", "Answers that are in the batch.", running),
            ("answers_waiting", "Answers that wait for room in it.", waiting),
            ("answers_held", "Answers that count against the queue's limit.", self._count_held()),
            ("cache_tokens", "Tokens of the cache that answers hold.", scheduler.used_tokens),
        ):
            yield GaugeMetricFamily(f"opkiln_{name}", meaning, value)
        yield CounterMetricFamily("opkiln_steps", "Steps of the model.", scheduler.steps)
        yield CounterMetricFamily(
            "opkiln_preemptions", "Times that an answer gave up its pages.", scheduler.preemptions
        )

    def text(self) -> bytes:
        return prometheus_client.generate_latest(self._registry)
