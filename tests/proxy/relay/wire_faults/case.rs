//! Runs rows in every setting, and holds each case to what the client and the counters must show.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;

use plumbline_test_support::audio::{SPEECH, TRANSCRIPTIONS};
use plumbline_test_support::*;

use super::backends::*;
use super::{Row, Wire};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mode {
    Guard,
    StreamUpstream,
    Observe,
}

#[derive(Clone, Copy, Debug)]
struct Case {
    route: &'static str,
    mode: Mode,
    stream: bool,
    has_fallback: bool,
    wire: Wire,
}

/// Fails with every case that went wrong, since the pattern among them shows the cause.
pub fn run(rows: &[Row]) {
    let mut failures = Vec::new();
    for routes in [&TEXT_APIS[..], &[TRANSCRIPTIONS], &[SPEECH]] {
        let pair = Pair::for_route(routes[0]);
        for mode in [Mode::Guard, Mode::StreamUpstream, Mode::Observe] {
            let settings = match (mode, &pair) {
                (Mode::StreamUpstream, Pair::Audio(..)) => continue,
                (Mode::StreamUpstream, _) => "guard.stream_upstream = true",
                (Mode::Observe, _) => "mode = 'observe'",
                (Mode::Guard, _) => "",
            };
            // An exam would meet an audio backend's fault too.
            let admission = if let Pair::Audio(..) = pair { NO_ADMISSION } else { "" };
            let settings = format!("{admission}guard.retry_burst = 10000\n{settings}");
            for has_fallback in [true, false] {
                let backends = &pair.backends()[..=usize::from(has_fallback)];
                let proxy = Proxy::in_front_of(backends, &settings);
                for (case, cause) in cases(rows, routes, mode, has_fallback) {
                    failures.extend(case.run(&pair, &proxy, cause, !failures.is_empty()).err());
                }
            }
        }
    }
    assert!(failures.is_empty(), "{} cases failed:\n{}", failures.len(), failures.join("\n"));
}

fn cases(
    rows: &[Row],
    routes: &[&'static str],
    mode: Mode,
    has_fallback: bool,
) -> Vec<(Case, Option<&'static str>)> {
    let mut cases = Vec::new();
    for &Row { wire, cause, needs_stream } in rows {
        let streams: &[bool] = match mode {
            Mode::StreamUpstream => &[false],
            _ if needs_stream => &[true],
            _ => &[true, false],
        };
        for &route in routes {
            let streams = streams.iter().filter(|&&stream| can_happen(route, stream, wire));
            cases.extend(
                streams.map(|&stream| (Case { route, mode, stream, has_fallback, wire }, cause)),
            );
        }
    }
    cases
}

impl Case {
    fn run(
        self,
        pair: &Pair,
        proxy: &Proxy,
        cause: Option<&str>,
        has_failed: bool,
    ) -> Result<(), String> {
        let attempt = || {
            let checked =
                catch_unwind(AssertUnwindSafe(|| self.check(pair, proxy, cause, has_failed)));
            if self.wire == Wire::Refused {
                pair.come_up();
                wait_until("it is back", || proxy.states()[0] == "healthy");
            }
            checked
        };
        // A health check may find the port closed first, and then the request is never refused.
        let checked = attempt().or_else(|panic| match self.wire {
            Wire::Refused => attempt().or_else(|_| attempt()),
            _ => Err(panic),
        });
        checked.map_err(|panic| {
            let why = panic.downcast_ref::<String>().map(String::as_str);
            let why = why.or(panic.downcast_ref().copied()).unwrap_or_default();
            format!("{self:?}: {:.300}", why.replace('\n', " "))
        })
    }

    fn check(self, pair: &Pair, proxy: &Proxy, cause: Option<&str>, has_failed: bool) {
        let Self { route, mode, stream, has_fallback, wire } = self;
        let (before, fallback_calls) = (proxy.metrics(), pair.fallback_calls());
        let (reply, sent) = pair.ask(proxy, route, stream, wire);
        // Once the test has failed, it doesn't wait long for each count that may never come.
        let deadline = Instant::now() + if has_failed { TIMEOUT / 100 } else { TIMEOUT / 2 };
        wait_until("the answer is counted", || {
            let now = proxy.metrics();
            let has_risen = |name| now.sum(name, &[]) > before.sum(name, &[]);
            has_risen("answers_total") && has_risen("first_attempts_total")
                || Instant::now() > deadline
        });
        // Read again, since a scrape sees the counters one after another.
        let after = proxy.metrics();
        eprintln!("{self:?}: {} {:.600}", reply.status, reply.text());

        let may_move = has_fallback && mode != Mode::Observe && can_be_rescued(route, stream, wire);
        let rescued_for = cause.filter(|_| may_move);
        let is_abort = matches!(wire, Wire::Fails(_, Fault::Finish(_)));
        match (mode, cause, sent) {
            (Mode::Observe, _, Some(sent)) | (Mode::Guard, None, Some(sent)) => {
                assert_eq!(reply.status, sent.status, "the status was changed");
                assert!(reply.body == sent.body, "the bytes were changed");
                let breaks = matches!(wire, Wire::Fails(_, Fault::Cut | Fault::CutInsideEvent));
                assert_eq!(reply.broke, breaks, "whether the connection broke");
            }
            _ if cause.is_none() || may_move => assert_is_the_right_answer(&reply, route, stream),
            _ if is_abort && shows_abort(&reply) => {}
            _ => assert_is_an_error(&reply, route, stream),
        }
        assert_eq!(
            pair.fallback_calls() > fallback_calls,
            rescued_for.is_some(),
            "the fallback was asked"
        );
        if let (Mode::StreamUpstream, None, Pair::Text(a, _)) = (mode, cause, pair) {
            assert_eq!(a.last_call().body["stream"], true, "it wasn't streamed upstream");
        }

        let counted =
            |name: &str, labels: &[&str]| after.sum(name, labels) - before.sum(name, labels);
        let assert_once = |name: &str, labels: &[&str]| {
            let counts = (counted(name, labels), counted(name, &[]));
            assert_eq!(counts, (1, 1), "{name} with {labels:?}, and in all");
        };
        match cause {
            Some(cause) => {
                assert_once("backend_failures_total", &["backend=a", &format!("cause={cause}")]);
                assert_once("first_attempts_total", &["backend=a", "outcome=error"]);
                assert_once(
                    "answers_total",
                    &[if may_move { "outcome=rescued" } else { "outcome=failed" }],
                );
            }
            None => {
                assert_eq!(counted("backend_failures_total", &[]), 0, "a failure was counted");
                assert_once("first_attempts_total", &["backend=a", "outcome=ok"]);
                assert_once("answers_total", &["backend=a", "outcome=complete"]);
            }
        }
        assert_eq!(rescue_marker(&reply).as_deref(), rescued_for, "the marker");
    }
}
