"""What `GET /metrics` tells Prometheus."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


class Metrics(Collector):
    """These are one server's metrics, in a registry of its own."""

    def __init__(self, model: Callable[[], tuple[str, Mapping[str, int]]]) -> None:
        """`model` gives the version and the tally of the model that is being served."""
        self._model, self.registry = model, CollectorRegistry()
        own = {"namespace": "quorank", "registry": self.registry}
        requests = Counter("requests", "Requests that were answered.", ["path", "status"], **own)
        seconds = Histogram(
            "request_seconds", "From a request's head to its answer.", ["path"], buckets=_SECONDS, **own
        )
        self._requests, self._seconds = cache(requests.labels), cache(seconds.labels)
        self._events = Counter(
            "events", "Events that were stored. Copies and filtered ones are unused.", ["use"], **own
        )
        self.waiting = Gauge("waiting_requests", "Requests that have come and are not yet answered.", **own)
        self.batches = Histogram(
            "batch_requests", "Requests scored in one call.", buckets=(1, 2, 4, 8, 16, 32, 64), **own
        )
        self.swaps = Counter("swaps", "New exports that were found.", ["outcome"], **own)
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def count_request(self, path: str, status: int, seconds: float) -> None:
        """Count a request that has been answered."""
        self._requests(path, status).inc()
        self._seconds(path).observe(seconds)

    def count_events(self, stored: int, used: int) -> None:
        """Count the events of a write."""
        self._events.labels("used").inc(used)
        self._events.labels("unused").inc(stored - used)

    def collect(self) -> Iterator[Metric]:
        """Yield what the model knows of itself."""
        version, tally = self._model()
        yield InfoMetricFamily("quorank_model", "The export that is being served.", {"version": version})
        counts = CounterMetricFamily(
            "quorank_scored", "What that model has scored, and its fallbacks.", labels=["what"]
        )
        for what, count in dict(tally).items():
            counts.add_metric([what], count)
        yield counts
