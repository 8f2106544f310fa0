//! `plumbline drain`, `eject`, `readmit`, `promote` and `rollback`: orders to a running proxy.

use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use ureq::RequestBuilder;

use super::{Outcome, status};
use crate::http;

/// Not a flag, which anyone on the machine could read.
const TOKEN_VARIABLE: &str = "PLUMBLINE_ADMIN_TOKEN";
const POLL_INTERVAL: Duration = Duration::from_millis(200);

#[derive(clap::Subcommand)]
pub enum Args {
    /// Send a backend no new requests, and let its open ones finish
    Drain {
        #[command(flatten)]
        target: Target,
        /// Return only once it has no request in flight
        #[arg(long)]
        wait: bool,
        /// How long to wait for that
        #[arg(long, value_name = "SECONDS", default_value_t = 600, requires = "wait")]
        timeout: u32,
    },
    /// Take a backend out for being wrong, until it is re-admitted. A canary is rolled back
    Eject(Target),
    /// Let a drained or ejected backend back in
    #[command(alias = "re-admit")]
    Readmit(Target),
    /// Make the canary serve, with the old backends as its fallbacks
    Promote(status::Args),
    /// Take the canary out of service, also after its promotion
    #[command(alias = "roll-back")]
    Rollback(status::Args),
}

#[derive(clap::Args)]
pub struct Target {
    /// The backend, as `plumbline status` names it
    name: String,
    #[command(flatten)]
    proxy: status::Args,
}

pub fn run(args: Args) -> Result<Outcome> {
    match args {
        Args::Drain { target, wait, timeout } => {
            target.order("drain", wait.then(|| Duration::from_secs(timeout.into())))
        }
        Args::Eject(target) => target.order("eject", None),
        Args::Readmit(target) => target.order("readmit", None),
        Args::Promote(proxy) => decide(&proxy, "promote"),
        Args::Rollback(proxy) => decide(&proxy, "rollback"),
    }
}

fn decide(proxy: &status::Args, verb: &str) -> Result<Outcome> {
    let status = post(&proxy.admin, &format!("/rollout/{verb}"))?;
    show(proxy, &status, status::rollout_summary(&status["rollout"]))
}

impl Target {
    fn order(&self, verb: &str, wait: Option<Duration>) -> Result<Outcome> {
        let encoded = path_segment(&self.name);
        let mut status = post(&self.proxy.admin, &format!("/backends/{encoded}/{verb}"))?;
        let entry = self.entry(&status)?;
        if !entry["order"].is_null() && entry["weight"] != 0.0 {
            eprintln!(
                "warning: no other backend is fit, so it still gets the requests that arrive"
            );
        }
        let orders = &status["orders"];
        if !entry["order"].is_null() && orders["saved"] == false && orders["error"].is_null() {
            eprintln!(
                "warning: the order is not saved in a state_dir, so a restart of the proxy would undo it"
            );
        }
        if let Some(limit) = wait {
            status = self.wait_until_idle(limit)?;
        }
        let entry = self.entry(&status)?;
        let field = |key: &str| status::text(&entry[key]);
        let mut text = format!("{} is {}", field("name"), field("state"));
        if entry["state"] == "ejected" {
            text += &format!(" for: {}", field("ejected_for"));
        }
        text += &format!(". Requests in flight: {}\n", field("in_flight"));
        text += &status::orders_problem(&status).unwrap_or_default();
        if entry["role"] == "canary" {
            text += &status::rollout_summary(&status["rollout"]);
        }
        show(&self.proxy, &status, text)
    }

    /// It is seen idle twice, since a request may have picked it just before the order.
    fn wait_until_idle(&self, limit: Duration) -> Result<Value> {
        let (start, mut was_idle) = (Instant::now(), false);
        loop {
            let status = status::fetch(&self.proxy.admin)?;
            let (name, entry) = (&self.name, self.entry(&status)?);
            ensure!(!entry["order"].is_null(), "`{name}` was re-admitted meanwhile");
            let is_idle = entry["in_flight"] == 0;
            if is_idle && was_idle {
                return Ok(status);
            }
            if !is_idle && start.elapsed() >= limit {
                let (open, seconds) = (&entry["in_flight"], limit.as_secs());
                bail!(
                    "`{name}` still has {open} in flight after {seconds} s, and goes on draining"
                );
            }
            was_idle = is_idle;
            std::thread::sleep(POLL_INTERVAL);
        }
    }

    fn entry<'a>(&self, status: &'a Value) -> Result<&'a Value> {
        let mut backends = status["backends"].as_array().into_iter().flatten();
        let entry = backends.find(|backend| backend["name"] == self.name);
        entry.with_context(|| format!("`{}` has left the configuration", self.name))
    }
}

pub fn path_segment(name: &str) -> String {
    name.bytes().map(|byte| format!("%{byte:02X}")).collect()
}

/// With the admin token, which no redirect may carry off. A refusal comes as a response.
pub fn authorized<B>(request: RequestBuilder<B>) -> RequestBuilder<B> {
    let request = request.config().http_status_as_error(false).max_redirects(0).build();
    match std::env::var(TOKEN_VARIABLE) {
        Ok(token) => request.header("authorization", format!("Bearer {}", token.trim())),
        Err(_) => request,
    }
}

/// Gives the proxy's status after the order.
fn post(admin: &str, path: &str) -> Result<Value> {
    let base = status::base_url(admin);
    let request = authorized(http::agent(status::TIMEOUT).post(format!("{base}{path}")));
    let absent = || format!("no Plumbline admin listener at {base}");
    let response = request.send_empty().with_context(absent)?;
    let code = response.status();
    let reply = http::json(response).with_context(absent)?;
    let refusal = status::text(&reply["error"]["message"]);
    match refusal.strip_prefix("plumbline: ") {
        Some(why) if code == 401 => bail!("{why}: put it in {TOKEN_VARIABLE}"),
        Some(why) => bail!("{why}"),
        None if code.is_success() && reply["backends"].is_array() => Ok(reply),
        None => bail!(absent()),
    }
}

fn show(proxy: &status::Args, status: &Value, text: String) -> Result<Outcome> {
    let text = if proxy.json { format!("{status}\n") } else { text };
    std::io::stdout().write_all(text.as_bytes())?;
    Ok(Outcome::Fine)
}
