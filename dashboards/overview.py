"""Is any backend wrong right now? The answer is at the top, and the reasons are below it.

Every panel adds processes up by backend name, so hundreds of sidecars draw as few lines as one.
"""

from grafana_foundation_sdk.builders.dashboard import Dashboard

from panels import Panel, Words, bars, board, choice, graph, listing, number, timeline
from promql import Scope, process_filters

PROCESS = Scope(("job", "namespace", "instance"))
BACKEND = Scope((*PROCESS.labels, "backend"))

VERDICTS: Words = {
    1: ("sound", "green"),
    2: ("unverified", "blue"),
    3: ("suspect", "orange"),
    4: ("wrong", "red"),
}
STATES: Words = {
    1: ("healthy", "green"),
    2: ("probing", "blue"),
    3: ("draining", "purple"),
    4: ("down", "orange"),
    5: ("ejected", "red"),
}


def build() -> Dashboard:
    filters = [
        *process_filters(),
        choice("backend", PROCESS.series("backend_info")),
    ]
    rows: list[str | list[Panel]] = [
        *glance(),
        "Traffic",
        *traffic(),
        "Loops, broken answers and rescues",
        *rescues(),
        "Prompts and the reference",
        *checks(),
        "Plumbline itself",
        *process(),
    ]
    return board("overview", "Is any backend wrong right now?", filters, rows)


def glance() -> list[list[Panel]]:
    def having(verdict: str) -> str:
        return "sum({})".format(BACKEND.series("backend_verdict", f'verdict="{verdict}"'))

    down = BACKEND.series("backend_state", 'state="down"')
    named = "job, namespace, instance, backend"
    since = BACKEND.series("backend_verdict_since_timestamp_seconds")
    verdicts = BACKEND.worst("backend_verdict", "verdict", VERDICTS, by=named)
    return [
        [
            number(
                "Wrong backends",
                "Found wrong on probes or beside a peer, so no client can cause it.",
                having("wrong"),
                colours={1: "red"},
            ),
            number(
                "Suspect backends",
                "They are convicted or diverge, but no exam or sound peer has confirmed it.",
                having("suspect"),
                colours={1: "orange"},
            ),
            number(
                "Unverified backends",
                "No reference has examined them. Only garbage would be noticed.",
                having("unverified"),
            ),
            number(
                "Backends down",
                "They refuse connections or fail their health checks.",
                f"sum({down})",
                colours={1: "orange"},
            ),
            number(
                "Answers failing",
                "Answers that broke off and were not rescued.",
                BACKEND.share("answers_total", 'outcome="failed"'),
                unit="percentunit",
                colours={0.01: "orange", 0.05: "red"},
                absent="no traffic",
            ),
            number(
                "Answers rescued",
                "Answers that another backend, or a nudge, finished.",
                BACKEND.share("answers_total", 'outcome="rescued"'),
                unit="percentunit",
                colours={0.05: "orange"},
                absent="no traffic",
            ),
        ],
        [
            timeline(
                "Verdict",
                "The worst among the processes that have a backend of this name.",
                {
                    "{{backend}}": BACKEND.worst(
                        "backend_verdict", "verdict", VERDICTS, by="backend"
                    )
                },
                VERDICTS,
            ),
            listing(
                "Which ones",
                "Each backend with the process that judges it: the worst 100, the worst first.",
                f"topk(100, {verdicts})",
                "verdict",
                VERDICTS,
            ),
        ],
        [
            listing(
                "Why, and since when",
                "The 100 verdicts that changed last, each with its reason.",
                f"topk(100, max by ({named}, verdict, reason) ({since})) * 1000",
                "since",
                unit="dateTimeAsIso",
            ),
        ],
        [
            timeline(
                "State",
                "The worst among the processes that have a backend of this name.",
                {"{{backend}}": BACKEND.worst("backend_state", "state", STATES, by="backend")},
                STATES,
            ),
            bars(
                "Nearest to a conviction",
                "How far the scores of live samples have added up. At 100% an exam follows.",
                "{{backend}} at {{instance}}",
                f"topk(5, max by ({named}) ({BACKEND.series('backend_suspicion')}))",
                "orange",
            ),
        ],
    ]


def traffic() -> list[list[Panel]]:
    first_token = "time_to_first_token_seconds"
    return [
        [
            graph(
                "Requests",
                "All that arrived, by route.",
                {"{{route}}": PROCESS.rate("requests_total", by="route")},
                "reqps",
                stacked=True,
            ),
            graph(
                "Answers",
                "How guarded requests ended.",
                {"{{outcome}}": BACKEND.rate("answers_total", by="outcome")},
                "reqps",
                stacked=True,
            ),
            graph(
                "In flight",
                "Requests that each backend is working on.",
                {"{{backend}}": f"sum by (backend) ({BACKEND.series('backend_in_flight')})"},
                "short",
                stacked=True,
            ),
        ],
        [
            graph(
                "Time to first token",
                "Of streamed answers, from the request's arrival until a backend gave text.",
                {
                    "{{backend}} median": BACKEND.quantile(0.5, first_token, by="backend"),
                    "{{backend}} p99": BACKEND.quantile(0.99, first_token, by="backend"),
                },
                "s",
            ),
            graph(
                "Time to the whole answer",
                "From the request's arrival to the end of an answer that ran to its end.",
                {
                    f"{{{{backend}}}} {name}": BACKEND.quantile(
                        q, "answer_duration_seconds", by="backend"
                    )
                    for name, q in (("median", 0.5), ("p99", 0.99))
                },
                "s",
            ),
            graph(
                "Delay added by Plumbline, p99",
                "request: before a backend got it. hold: the longest that any of an answer's text "
                "was kept back. rescue: each wait for another backend.",
                {"{{stage}}": PROCESS.quantile(0.99, "added_delay_seconds", by="stage")},
                "s",
            ),
        ],
    ]


def rescues() -> list[list[Panel]]:
    attempts = "first_attempts_total"
    failures = BACKEND.occurring("backend_failures_total", "backend", "cause")
    rescued = BACKEND.rate("answers_total", 'outcome="rescued"', by="backend")
    broken = BACKEND.occurring("broken_answers_total", "backend", "kind")
    return [
        [
            graph(
                "First attempts that loop",
                "Models loop, and clients can make them. Look for one backend above its peers.",
                {"{{backend}}": BACKEND.share(attempts, 'outcome="loop"', by="backend")},
                "percentunit",
            ),
            graph(
                "Loops by kind",
                "garbage and empty point at the server. The others may be the model's own.",
                {"{{kind}}": BACKEND.rate("loops_total", 'level="suspect"', by="kind")},
                "cps",
                stacked=True,
            ),
            graph(
                "Backend failures",
                "Refused connections, cut streams, server errors and stalls.",
                {"{{backend}} {{cause}}": failures},
                "cps",
                stacked=True,
            ),
        ],
        [
            graph(
                "Rescued answers",
                "By the backend that began them, which after a refusal is the one that took over.",
                {"{{backend}}": rescued},
                "cps",
                stacked=True,
            ),
            graph(
                "Rescues that failed",
                "repeats: the second backend looped too. budget: too many rescues have failed.",
                {"{{reason}}": PROCESS.occurring("failed_rescues_total", "reason")},
                "cps",
                stacked=True,
            ),
            graph(
                "Discarded tokens",
                "Generated and never delivered: what loops and rescues cost.",
                {"{{backend}}": BACKEND.rate("discarded_tokens_total", by="backend")},
                "cps",
            ),
        ],
        [
            graph(
                "First attempts that are broken",
                "Models break tool calls too. Look for one backend above its peers.",
                {"{{backend}}": BACKEND.share(attempts, 'outcome="broken"', by="backend")},
                "percentunit",
            ),
            graph(
                "Broken answers by kind",
                "lost_call and markup point at the server's parsers, and gibberish at its weights.",
                {"{{backend}} {{kind}}": broken},
                "cps",
                stacked=True,
            ),
        ],
    ]


def checks() -> list[list[Panel]]:
    scored = BACKEND.rate("shadow_score_count", by="backend")
    return [
        [
            graph(
                "Prompts that differ",
                "Of those compared with Hugging Face's rendering. It should be 0.",
                {
                    "{{backend}}": BACKEND.share(
                        "prompt_checks_total", 'result="different"', by="backend"
                    )
                },
                "percentunit",
            ),
            graph(
                "Mean score of samples",
                "From 0 (sound) to 1. A healthy backend stays at or near 0.",
                {"{{backend}}": BACKEND.mean("shadow_score", by="backend")},
                "none",
                top=1,
            ),
            graph(
                "First-token divergence, p90",
                "KL divergence from the reference, in nats.",
                {"{{backend}}": BACKEND.quantile(0.9, "shadow_first_token_kl", by="backend")},
                "none",
            ),
        ],
        [
            graph(
                "Shadow coverage",
                "The share of answers that were scored as random samples. Compare shadow.sample.",
                {"{{backend}}": f"{scored} / {BACKEND.rate('answers_total', by='backend')}"},
                "percentunit",
            ),
            graph(
                "Checks skipped",
                "Neither a pass nor a fault.",
                {
                    "shadow: {{reason}}": PROCESS.occurring("shadow_skipped_total", "reason"),
                    "prompt: {{reason}}": PROCESS.occurring("prompts_skipped_total", "reason"),
                },
                "cps",
                stacked=True,
            ),
            graph(
                "Convictions",
                "A conviction leads to an exam, which confirms it or not.",
                {"{{backend}}": BACKEND.rate("convictions_total", by="backend") + " * 60"},
                "cpm",
            ),
        ],
    ]


def process() -> list[list[Panel]]:
    cpu = f"rate({PROCESS.series('process_cpu_seconds_total')}[$__rate_interval])"
    memory = PROCESS.series("process_resident_memory_bytes")
    versions = (
        f"count by (version, mode, model) ({PROCESS.series('config_info')}"
        f" * on (job, instance) group_left (version) {PROCESS.series('build_info')})"
    )
    return [
        [
            number(
                "Processes not ready",
                "They have no serving backend that is up and admitted.",
                f"sum(1 - {PROCESS.series('ready')})",
                colours={1: "orange"},
            ),
            number(
                "Processes without their reference",
                "They skip their samples.",
                f"sum(1 - {PROCESS.series('shadow_reference_up')})",
                colours={1: "orange"},
                absent="shadow off",
            ),
            number(
                "Processes with a bad file",
                "Their last reload was refused, so they run on the configuration before it.",
                f"sum(1 - {PROCESS.series('config_valid')})",
                colours={1: "orange"},
            ),
            number(
                "Reloads",
                "In the time range that is shown, refused ones included.",
                f"round({PROCESS.total('config_reloads_total')})",
            ),
        ],
        [
            graph(
                "Refusals",
                "What Plumbline turned away at one of its limits.",
                {"{{limit}}": PROCESS.occurring("refusals_total", "limit")},
                "cps",
                stacked=True,
            ),
            graph(
                "CPU",
                "Cores used by a proxy, without its reference.",
                {"busiest": f"max({cpu})", "mean": f"avg({cpu})"},
                "none",
            ),
            graph(
                "Memory",
                "Resident in a proxy, without its reference.",
                {"largest": f"max({memory})", "mean": f"avg({memory})"},
                "bytes",
            ),
        ],
        [listing("Versions", "What is running.", versions, "processes")],
    ]
