//! Many requests through one proxy, while everything around it is killed, stalled and changed.
//!
//! `PLUMBLINE_SOAK_REQUESTS` sets how many. Each answer names its prompt, and is checked exactly.

mod deployment;
mod servers;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use plumbline_test_support::*;
use serde_json::json;

use deployment::{DISRUPTIONS, Deployment};

const CLIENTS: usize = 24;
/// How often each disruption comes.
const ROUNDS: usize = 4;
/// Far more than are open at once. If each were new, the tokenizer's cache would look like a leak
/// until it had reached its 64 MiB.
const PROMPTS: usize = 1000;
const MAX_FAILURES: usize = 10;

#[derive(Default)]
struct Load {
    begun: AtomicUsize,
    is_over: AtomicBool,
    failures: Mutex<Vec<String>>,
}

/// Ends the load even if the test panics, so that its threads can be joined.
struct Ending<'a>(&'a Load);

impl Drop for Ending<'_> {
    fn drop(&mut self) {
        self.0.is_over.store(true, SeqCst);
    }
}

#[test]
#[ignore = "takes minutes"]
fn soak_loses_no_request_doubles_no_text_and_stays_flat() {
    servers::serve_if_asked();
    let total = std::env::var("PLUMBLINE_SOAK_REQUESTS").map_or(100_000, |n| n.parse().unwrap());
    let (mut deployment, load, start) = (Deployment::new(), Load::default(), Instant::now());
    let url = format!("{}{CHAT}", deployment.proxy.url);
    let mut memory = [0f64; ROUNDS];

    std::thread::scope(|scope| {
        let _ending = Ending(&load);
        for _ in 0..CLIENTS {
            scope.spawn(|| ask_until_over(&url, &load));
        }
        let disruptions = ROUNDS * DISRUPTIONS.len();
        for (number, disruption) in DISRUPTIONS.iter().cycle().take(disruptions).enumerate() {
            let round = number / DISRUPTIONS.len();
            // Half of a disruption's requests meet it, and the other half meet what follows it.
            let due = |halves: usize| {
                load.begun.load(SeqCst) * 2 * disruptions >= total * (2 * number + halves)
            };
            deployment.disrupt(*disruption, round, || due(1) || load.is_over.load(SeqCst));
            loop {
                memory[round] = memory[round].max(deployment.proxy.process.resident_mib());
                if due(2) || load.is_over.load(SeqCst) {
                    break;
                }
                std::thread::sleep(Duration::from_millis(100));
            }
            let failures = load.failures.lock().unwrap().clone();
            assert!(failures.is_empty(), "after {disruption:?} in round {round}: {failures:#?}");
        }
    });

    let count = |name, labels| deployment.proxy.metric(name, labels);
    let (requests, failures) = (load.begun.into_inner(), load.failures.into_inner().unwrap());
    println!(
        "{requests} requests in {:.0?}, {} wrong or lost; peak MiB in each round: {memory:.1?}\n\
         rescues: {} cut, {} stalled, {} down; {} reloads; {} shadow checks\n\
         incidents: {} written, {} failed",
        start.elapsed(),
        failures.len(),
        count("failovers_total", &["cause=cut"]),
        count("failovers_total", &["cause=stall"]),
        count("failovers_total", &["cause=down"]),
        count("config_reloads_total", &[]),
        count("shadow_checks_total", &[]),
        count("incidents_total", &["result=written"]),
        count("incidents_total", &["result=failed"]),
    );
    assert!(failures.is_empty(), "{failures:#?}");
    assert!(requests >= total && count("shadow_checks_total", &[]) > 0);
    // The first round warms everything up.
    assert!(memory[ROUNDS - 1] < memory[1] + 4.0, "{memory:?}");
    deployment.assert_state_is_within_its_cap();
}

fn ask_until_over(url: &str, load: &Load) {
    let config = ureq::config::Config::builder().proxy(None).http_status_as_error(false);
    let agent = config.timeout_global(Some(TIMEOUT)).build().new_agent();
    while !load.is_over.load(SeqCst) {
        let number = load.begun.fetch_add(1, SeqCst);
        if let Err(why) = ask(&agent, url, number % PROMPTS) {
            let mut failures = load.failures.lock().unwrap();
            failures.push(format!("request {number}: {why}"));
            load.is_over.fetch_or(failures.len() >= MAX_FAILURES, SeqCst);
        }
    }
}

fn ask(agent: &ureq::Agent, url: &str, number: usize) -> Result<(), Box<dyn std::error::Error>> {
    let is_streamed = number.is_multiple_of(2);
    let messages = json!([{"role": "user", "content": format!("{QUESTION} #{number}#")}]);
    let request = whole(json!({"messages": messages, "stream": is_streamed})).to_string();
    let (head, mut body) =
        agent.post(url).content_type("application/json").send(request)?.into_parts();
    let (status, body) = (head.status.as_u16(), body.read_to_vec()?);
    let reply = Reply { status, headers: head.headers, body, broke: false };
    let read = AssertUnwindSafe(|| if is_streamed { reply.stream() } else { reply.whole() });
    match catch_unwind(read) {
        Ok(answer)
            if answer.content() == servers::answer_to(number)
                && answer.finish() == Some("stop") =>
        {
            Ok(())
        }
        _ => Err(reply.text().into()),
    }
}
