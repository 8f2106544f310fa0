"""Is the new version as good as the old? For a proxy's own rollout, and for sidecars.

Both halves compare first attempts, because a rescue hides a fault from every later measure.
"""

from grafana_foundation_sdk.builders.dashboard import Dashboard

from overview import VERDICTS
from panels import Panel, Words, bars, board, choice, graph, listing, number, timeline
from promql import Scope, process_filters

PROCESS = Scope(("job", "namespace", "instance"))
SIDECARS = Scope((*PROCESS.labels, "revision"))

STATES: Words = {1: ("promoted", "green"), 2: ("running", "blue"), 3: ("rolled_back", "red")}


def build() -> Dashboard:
    filters = [
        *process_filters(),
        choice("revision", PROCESS.series("build_info")),
    ]
    rows: list[str | list[Panel]] = [
        "A proxy's own rollout: the canary backend against the stable ones",
        *own_rollout(),
        "Sidecars: each revision's own engines, added up",
        *sidecars(),
    ]
    return board("canary", "Is the new version as good as the old?", filters, rows)


def own_rollout() -> list[list[Panel]]:
    def evidence(toward: str, pick: str) -> str:
        series = PROCESS.series("rollout_evidence", f'toward="{toward}"')
        return f"{pick} by (measure) ({series})"

    def samples(group: str) -> str:
        return "sum({})".format(PROCESS.series("rollout_samples", f'group="{group}"'))

    none = "no rollout"
    return [
        [
            number(
                "Rollout",
                "Each proxy decides for itself. With several, this is the worst state.",
                PROCESS.worst("rollout_state", "state", STATES) + " > 0",
                words=STATES,
                absent=none,
            ),
            number(
                "Step",
                "Which of rollout.steps it has reached.",
                f"min({PROCESS.series('rollout_step')})",
                absent=none,
            ),
            number(
                "Canary's share",
                "Of new requests.",
                f"avg({PROCESS.series('rollout_share')})",
                unit="percentunit",
                absent=none,
            ),
            number("Canary's samples", "That the test rests on.", samples("canary"), absent=none),
        ],
        [
            bars(
                "Evidence for the next step",
                "Every measure has to reach 100%. No data is not a pass.",
                "{{measure}}",
                evidence("promotion", "min"),
                "green",
            ),
            bars(
                "Evidence for a rollback",
                "One measure at 100% is enough.",
                "{{measure}}",
                evidence("rollback", "max"),
                "red",
            ),
        ],
        [
            graph(
                "Rates under test",
                "What the sequential test sees, for each measure.",
                {
                    "{{measure}}: {{group}}": (
                        f"avg by (measure, group) ({PROCESS.series('rollout_rate')})"
                    )
                },
                "percentunit",
            ),
            graph(
                "First attempts by backend",
                "The traffic that each really gets.",
                {"{{backend}}": PROCESS.rate("first_attempts_total", by="backend")},
                "reqps",
                stacked=True,
            ),
            graph(
                "Share over time",
                "The canary's share of new requests.",
                {"share": f"avg({PROCESS.series('rollout_share')})"},
                "percentunit",
                top=1,
            ),
        ],
    ]


def sidecars() -> list[list[Panel]]:
    # A sidecar's fallback leads to other pods, whose faults aren't this revision's.
    serving = SIDECARS.series("backend_info", 'role="serve"')

    def own(query: str, by: str = "revision", how: str = "sum") -> str:
        return f"{how} by ({by}) (({query}) and on (job, instance, backend) {serving})"

    def rate(metric: str, *matchers: str, by: str = "revision") -> str:
        return own(f"rate({SIDECARS.series(metric, *matchers)}[$__rate_interval])", by)

    def share(title: str, about: str, metric: str, matcher: str) -> Panel:
        query = f"{rate(metric, matcher)} / {rate(metric)}"
        return graph(title, about, {"{{revision}}": query}, "percentunit")

    attempts = "first_attempts_total"
    verdict = SIDECARS.worst(
        "backend_verdict", "verdict", VERDICTS, by="revision, job, instance, backend"
    )
    first_token = rate("time_to_first_token_seconds_bucket", by="le, revision")
    return [
        [
            timeline(
                "Verdict",
                "The worst of each revision's engines.",
                {"{{revision}}": own(verdict, how="max")},
                VERDICTS,
            ),
            listing(
                "Engines",
                "How many pods of each revision there are, and what their engines say they are.",
                f"count by (revision, engine) ({serving})",
                "pods",
            ),
        ],
        [
            share("Loops", "Of first attempts.", attempts, 'outcome="loop"'),
            share("Errors", "Of first attempts.", attempts, 'outcome="error"'),
            share("Broken answers", "Of first attempts.", attempts, 'outcome="broken"'),
            share("Cut at the length limit", "Of first attempts.", attempts, 'outcome="length"'),
            share(
                "Prompts that differ",
                "Of those compared with Hugging Face's rendering.",
                "prompt_checks_total",
                'result="different"',
            ),
        ],
        [
            graph(
                "First attempts",
                "The shares above mean little where these are few.",
                {"{{revision}}": rate(attempts)},
                "reqps",
                stacked=True,
            ),
            graph(
                "Mean score of samples",
                "From 0 (sound) to 1, as the reference judges them.",
                {"{{revision}}": f"{rate('shadow_score_sum')} / {rate('shadow_score_count')}"},
                "none",
                top=1,
            ),
            graph(
                "Time to first token, p90",
                "Of streamed answers.",
                {"{{revision}}": f"histogram_quantile(0.9, {first_token})"},
                "s",
            ),
        ],
    ]
