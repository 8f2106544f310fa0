//! `plumbline incidents`: lists incidents or shows one, from a state folder or a running proxy.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, bail, ensure};
use plumbline_proxy::incidents::{Filter, Incident, KINDS, Listing, Store, Summary, Text};
use serde_json::Value;

use super::{Outcome, operate, status};
use crate::http;
use crate::table::{self, printable};

const ROWS_PRINTED: usize = 50;
const MAX_REPLY_BYTES: u64 = 512 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// The one to show, by its id, that id's last part, or its request's id
    id: Option<String>,
    /// Read this folder, in place of asking a running proxy
    #[arg(long, value_name = "FOLDER", conflicts_with = "admin")]
    state_dir: Option<PathBuf>,
    /// The proxy's admin listener. Users' text takes the token in $PLUMBLINE_ADMIN_TOKEN, if it has one
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:9090")]
    admin: String,
    /// Only those of this backend
    #[arg(long, value_name = "NAME")]
    backend: Option<String>,
    /// Only those of this kind; a rescue also counts as what it was rescued from
    #[arg(long, value_parser = KINDS)]
    kind: Option<String>,
    /// Only those with this decision, such as `move` or `end`
    #[arg(long)]
    action: Option<String>,
    /// Only those from this time on, in UTC, or from so long ago, such as `2h`
    #[arg(long, value_name = "TIME")]
    since: Option<String>,
    /// Only those up to this time
    #[arg(long, value_name = "TIME")]
    until: Option<String>,
    /// Only those of the request with this id, answer id or trace id
    #[arg(long, value_name = "ID")]
    request_id: Option<String>,
    /// How many of the latest to list [default: 50, or all with --json]
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<Outcome> {
    let text = match &args.id {
        Some(id) if args.json => format!("{}\n", serde_json::to_string(&args.find(id)?)?),
        Some(id) => describe(&args.find(id)?),
        None if args.json => format!("{}\n", serde_json::to_string(&args.list()?)?),
        None => describe_list(&args.list()?),
    };
    std::io::stdout().write_all(text.as_bytes())?;
    Ok(Outcome::Fine)
}

impl Args {
    fn list(&self) -> Result<Listing> {
        let limit = self.limit.or((!self.json).then_some(ROWS_PRINTED)).map(|it| it.to_string());
        let pairs = [
            ("backend", &self.backend),
            ("kind", &self.kind),
            ("action", &self.action),
            ("since", &self.since),
            ("until", &self.until),
            ("request_id", &self.request_id),
            ("limit", &limit),
        ];
        let pairs = Vec::from_iter(
            pairs.into_iter().filter_map(|(key, value)| Some((key, value.as_deref()?))),
        );
        let filter = Filter::new(pairs.iter().copied()).map_err(Error::msg)?;
        match &self.state_dir {
            Some(folder) => store(folder)?
                .list(&filter)
                .with_context(|| format!("cannot read {}", folder.display())),
            None => serde_json::from_slice(&self.fetch("", &pairs)?)
                .context("the reply is no list of incidents"),
        }
    }

    fn find(&self, id: &str) -> Result<Incident> {
        match &self.state_dir {
            Some(folder) => {
                let found = store(folder)?
                    .find(id)
                    .with_context(|| format!("cannot read the incident {id:?}"))?;
                found
                    .with_context(|| format!("there is no incident {id:?} in {}", folder.display()))
            }
            None => Incident::parse(&self.fetch(&format!("/{}", operate::path_segment(id)), &[])?)
                .map_err(Error::msg),
        }
    }

    fn fetch(&self, path: &str, query: &[(&str, &str)]) -> Result<Vec<u8>> {
        let base = status::base_url(&self.admin);
        let request = http::agent(status::TIMEOUT)
            .get(format!("{base}/incidents{path}"))
            .query_pairs(query.iter().copied());
        let absent =
            || format!("no Plumbline admin listener at {base}; --state-dir reads a folder");
        let mut response = operate::authorized(request).call().with_context(absent)?;
        let body = response
            .body_mut()
            .with_config()
            .limit(MAX_REPLY_BYTES)
            .read_to_vec()
            .with_context(absent)?;
        if response.status().is_success() {
            return Ok(body);
        }
        let refusal: Value = serde_json::from_slice(&body).with_context(absent)?;
        bail!("{}", status::text(&refusal["error"]["message"]).trim_start_matches("plumbline: "))
    }
}

/// It may be given the folder of incidents itself.
fn store(folder: &Path) -> Result<Store> {
    ensure!(folder.is_dir(), "there is no folder {}", folder.display());
    let is_inner = folder.ends_with("incidents") && !folder.join("incidents").exists();
    Ok(Store::new(Some(folder.parent().filter(|_| is_inner).unwrap_or(folder))))
}

fn describe_list(listing: &Listing) -> String {
    let titles = ["TIME", "ID", "KIND", "REASON", "BACKEND", "DECISION", "REQUEST"];
    let row = |it: &Summary| {
        let decision = it.decision.as_ref().map_or("-".into(), |it| action(&it.action, it.taken));
        let (id, request) =
            (it.id.rsplit('-').next().unwrap_or_default(), it.request_id.as_deref().unwrap_or("-"));
        [&it.time, id, &it.kind, &it.reason, &it.backend, &decision, request]
            .map(printable)
            .to_vec()
    };
    let rows = Vec::from_iter(
        [titles.map(str::to_owned).to_vec()].into_iter().chain(listing.incidents.iter().map(row)),
    );
    let mut text = match listing.total {
        0 => "No incidents.\n".to_owned(),
        total => {
            format!("{}\n{} of {total} are shown.\n", table::format(&rows), listing.incidents.len())
        }
    };
    for (taken, lead) in [(true, "What was done"), (false, "What `guard` would have done")] {
        let counts = listing.decisions.iter().filter(|it| it.taken == taken);
        let counts =
            Vec::from_iter(counts.map(|it| format!("{} {}", printable(&it.action), it.count)));
        if !counts.is_empty() {
            text += &format!("{lead}: {}\n", counts.join(", "));
        }
    }
    if listing.unreadable > 0 {
        text += &format!("{} more can't be read.\n", listing.unreadable);
    }
    text
}

fn action(name: &str, is_taken: bool) -> String {
    if is_taken || name == "none" { name.to_owned() } else { format!("would {name}") }
}

fn describe(incident: &Incident) -> String {
    let mut rows = Vec::from_iter(
        incident.facts().into_iter().map(|(name, value)| vec![name.to_owned(), printable(&value)]),
    );
    if let Some(it) = &incident.decision {
        rows.push(vec![
            "Decision".into(),
            printable(&format!("{}: {}", action(&it.action, it.taken), it.reason)),
        ]);
    }
    let mut text = format!("{}\n\n{}\n", printable(&incident.id), table::format(&rows));
    text.extend(incident.findings().iter().map(|line| printable(line) + "\n"));
    let written = incident
        .answers
        .iter()
        .filter_map(|it| Some((format!("{} wrote", it.backend), it.text.as_ref()?)));
    for (title, answer) in
        written.chain(incident.delivered.iter().map(|it| ("The client got".into(), it)))
    {
        text += &format!("\n{}\n{}", printable(&title), quote(answer));
    }
    match (&incident.request, &incident.left_out) {
        (Some(_), _) => {
            text + "\n--json gives its request too, and `plumbline check --request` replays that.\n"
        }
        (None, Some(why)) => text + &format!("\n{}\n", printable(why)),
        (None, None) => text,
    }
}

fn quote(answer: &Text) -> String {
    let passages = answer.passages().filter(|(_, text)| !text.is_empty());
    let quoted = |(name, text): (String, &str)| {
        let lines = text.lines().map(|line| format!("  | {}\n", printable(line)));
        format!("  {}:\n{}", printable(&name), String::from_iter(lines))
    };
    passages.map(quoted).collect()
}
