//! Picks incidents, and sums up what was decided about them.

use std::collections::BTreeMap;
use std::time::{SystemTime, UNIX_EPOCH};

use plumbline_request::observer::Decision;
use serde::{Deserialize, Serialize};

use super::incident::{KINDS, time_text};

/// All of an incident that a list shows. It has no user's text.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Summary {
    pub id: String,
    pub time: String,
    pub kind: String,
    pub reason: String,
    pub backend: String,
    pub client: Option<String>,
    pub request_id: Option<String>,
    pub completion_id: Option<String>,
    pub trace_id: Option<String>,
    pub decision: Option<Decision>,
}

/// What is not set lets all through.
#[derive(Default)]
pub struct Filter {
    backend: Option<String>,
    kind: Option<String>,
    action: Option<String>,
    request_id: Option<String>,
    since: Option<String>,
    until: Option<String>,
    pub offset: usize,
    pub limit: Option<usize>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Listing {
    /// Newest first.
    pub incidents: Vec<Summary>,
    /// How many meet the filter, whatever its limit.
    pub total: usize,
    /// Of all those, the commonest first.
    pub decisions: Vec<DecisionCount>,
    /// Files that are named as incidents, and can't be read as any.
    pub unreadable: usize,
}

#[derive(Serialize, Deserialize)]
pub struct DecisionCount {
    pub action: String,
    pub taken: bool,
    pub count: usize,
}

impl Filter {
    /// From keys and values, as in a query. An empty value sets nothing.
    pub fn new<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> Result<Self, String> {
        let mut filter = Self::default();
        for (key, value) in pairs.into_iter().map(|(key, value)| (key, value.trim())) {
            let (text, count) = (
                Some(value.to_owned()),
                value.parse().map_err(|_| format!("`{key}` must be a count")),
            );
            match key {
                _ if value.is_empty() => {}
                "kind" if !KINDS.contains(&value) => {
                    return Err(format!("`kind` must be one of {}", KINDS.join(", ")));
                }
                "kind" => filter.kind = text,
                "backend" => filter.backend = text,
                "action" => filter.action = text,
                "request_id" => filter.request_id = text,
                "since" => filter.since = Some(moment(key, value)?),
                "until" => filter.until = Some(moment(key, value)?),
                "offset" => filter.offset = count?,
                "limit" => filter.limit = Some(count?),
                _ => return Err(format!("there is no filter {key:?}")),
            }
        }
        Ok(filter)
    }

    fn admits(&self, it: &Summary) -> bool {
        let ids = [&it.request_id, &it.completion_id, &it.trace_id];
        // A rescued loop is both a rescue and a loop.
        let is_failure = it.kind == "rescue" && !KINDS.contains(&&*it.reason);
        let is_kind = |kind: &String| {
            *kind == it.kind
                || (it.kind == "rescue" && *kind == it.reason)
                || (is_failure && kind == "failure")
        };
        self.kind.as_ref().is_none_or(is_kind)
            && self.backend.as_ref().is_none_or(|name| *name == it.backend)
            && self
                .action
                .as_ref()
                .is_none_or(|action| it.decision.as_ref().is_some_and(|it| it.action == *action))
            && (self.request_id.is_none() || ids.contains(&&self.request_id))
            && self.since.as_ref().is_none_or(|since| *since <= it.time)
            && self.until.as_ref().is_none_or(|until| it.time <= *until)
    }

    pub(super) fn apply<'a>(&self, newest_first: impl Iterator<Item = &'a Summary>) -> Listing {
        let (mut listing, mut decisions) = (Listing::default(), BTreeMap::new());
        for summary in newest_first.filter(|it| self.admits(it)) {
            if listing.total >= self.offset
                && self.limit.is_none_or(|it| listing.incidents.len() < it)
            {
                listing.incidents.push(summary.clone());
            }
            listing.total += 1;
            summary
                .decision
                .iter()
                .for_each(|it| *decisions.entry((it.taken, &it.action)).or_insert(0) += 1);
        }
        let count = |((taken, action), count): ((_, &String), _)| DecisionCount {
            action: action.clone(),
            taken,
            count,
        };
        listing.decisions = decisions.into_iter().map(count).collect();
        listing.decisions.sort_by_key(|it| std::cmp::Reverse(it.count));
        listing
    }
}

/// As incidents write their times, so that the texts can be compared. Without an offset it is UTC.
fn moment(key: &str, text: &str) -> Result<String, String> {
    let ago = humantime::parse_duration(text)
        .ok()
        .map(|ago| SystemTime::now().checked_sub(ago).unwrap_or(UNIX_EPOCH));
    let in_utc = || jiff::tz::Offset::UTC.to_timestamp(text.parse().ok()?).ok();
    let time =
        ago.or_else(|| text.parse::<jiff::Timestamp>().ok().or_else(in_utc).map(SystemTime::from));
    let time = time
        .ok_or(format!("`{key}` must be a time like 2026-01-31T09:00, or how long ago, like 2h"))?;
    Ok(time_text(time.max(UNIX_EPOCH)))
}
