"""PromQL for Plumbline's metrics, within the dashboard's filters."""

from collections.abc import Iterable
from dataclasses import dataclass

from grafana_foundation_sdk.builders import dashboard

from panels import Words, choice


@dataclass(frozen=True)
class Scope:
    """The labels that dashboard variables of the same names filter by."""

    labels: tuple[str, ...]

    def series(self, metric: str, *matchers: str) -> str:
        filters = [f'{label}=~"${label}"' for label in self.labels]
        return f"plumbline_{metric}{{{', '.join([*filters, *matchers])}}}"

    def rate(self, metric: str, *matchers: str, by: str = "") -> str:
        return _sum(f"rate({self.series(metric, *matchers)}[$__rate_interval])", by)

    def occurring(self, metric: str, *labels: str) -> str:
        """The rates that aren't 0, or else one line at 0, so that a quiet hour isn't "No data"."""
        quiet = f'label_replace({self.rate(metric)}, "{labels[-1]}", "none", "", "")'
        return f"{self.rate(metric, by=', '.join(labels))} > 0 or on () {quiet}"

    def total(self, metric: str, *matchers: str, by: str = "") -> str:
        """Over the whole time range that is shown."""
        return _sum(f"increase({self.series(metric, *matchers)}[$__range])", by)

    def share(self, metric: str, matcher: str, *, by: str = "") -> str:
        """The part of a counter's rate that has these labels."""
        return f"{self.rate(metric, matcher, by=by)} / {self.rate(metric, by=by)}"

    def quantile(self, q: float, metric: str, *matchers: str, by: str) -> str:
        buckets = self.rate(f"{metric}_bucket", *matchers, by=f"le, {by}")
        return f"histogram_quantile({q}, {buckets})"

    def mean(self, metric: str, *, by: str) -> str:
        return f"{self.rate(f'{metric}_sum', by=by)} / {self.rate(f'{metric}_count', by=by)}"

    def worst(self, metric: str, label: str, words: Words, *, by: str = "") -> str:
        """Of a gauge that is 1 for one value of `label`: the highest of the numbers in `words`."""
        ranked: Iterable[str] = (
            self.series(metric, f'{label}="{word}"') + f" * {rank}"
            for rank, (word, _) in words.items()
        )
        return f"max{f' by ({by}) ' if by else ''}({' or '.join(ranked)})"


def _sum(query: str, by: str) -> str:
    return f"sum by ({by}) ({query})" if by else f"sum({query})"


def process_filters() -> list[dashboard.QueryVariable]:
    """Job, namespace and instance, each narrowed by those before it."""
    return [
        choice("job", "plumbline_build_info"),
        choice("namespace", Scope(("job",)).series("build_info")),
        choice("instance", Scope(("job", "namespace")).series("build_info")),
    ]
