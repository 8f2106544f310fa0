//! One incident, as it is stored. Files of every version read into the same type.

use std::time::SystemTime;

use plumbline_fleet::backend::Backend;
use plumbline_fleet::generation::Generation;
use plumbline_request::exchange::Exchange;
use plumbline_request::observer::{Decision, Finding, Generated, Part, Report};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::scoring::Assessment;

const FORMAT_VERSION: u64 = 2;
pub const KINDS: [&str; 5] = ["loop", "broken", "failure", "rescue", "conviction"];

/// Without the operator's consent it holds positions and scores, and no text or token id.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Incident {
    pub version: u64,
    /// Its file's name, without `.json`.
    pub id: String,
    pub kind: String,
    pub reason: String,
    pub time: String,
    /// When its request arrived.
    pub began: Option<String>,
    pub backend: String,
    pub engine: String,
    pub model: Option<String>,
    pub model_revision: Option<String>,
    pub request_id: Option<String>,
    pub completion_id: Option<String>,
    pub trace_id: Option<String>,
    pub route: Option<String>,
    pub stream: Option<bool>,
    pub rules: Vec<String>,
    pub client: Option<String>,
    pub decision: Option<Decision>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub outcome: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub events: Vec<Value>,
    /// Of the answer that led to a conviction.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scores: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exam: Option<Value>,
    /// One for each response, the first backend's first.
    pub answers: Vec<Answer>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub delivered: Option<Text>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request: Option<Box<RawValue>>,
    /// Why text that was to be kept isn't here.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub left_out: Option<String>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Answer {
    pub backend: String,
    pub engine: String,
    pub finish: Option<String>,
    pub steered: bool,
    pub scores: Option<Value>,
    /// What its backend wrote.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub text: Option<Text>,
    /// What that goes on from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub handed: Option<Text>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Text {
    pub reasoning: String,
    pub content: String,
    pub calls: Vec<Call>,
    /// The answer went on beyond this.
    pub shortened: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Call {
    pub name: String,
    pub arguments: String,
}

impl Incident {
    pub(crate) fn new(
        generation: &Generation,
        kind: &str,
        reason: &str,
        backend: &Backend,
    ) -> Self {
        let time = time_text(SystemTime::now());
        Self {
            version: FORMAT_VERSION,
            id: format!("{}-{kind}-{:08x}", time.replace([':', '-'], ""), fastrand::u32(..)),
            kind: kind.to_owned(),
            reason: reason.to_owned(),
            time,
            backend: backend.name().to_owned(),
            engine: backend.profile().engine.clone(),
            model: generation.config.model.as_ref().map(|model| model.source.clone()),
            model_revision: generation.model_revision().map(str::to_owned),
            ..Self::default()
        }
    }

    pub(crate) fn of_answer(report: &Report<'_>, finding: &Finding) -> Self {
        // A backend that was down has had no part in it.
        let is_origins = matches!(finding.kind, "loop" | "broken")
            || report.events.first().is_some_and(|it| it["backend"] == report.origin.name());
        let backend = if is_origins { report.origin } else { report.first_tried };
        let incident =
            Self::new(&report.exchange.generation, finding.kind, finding.reason, backend);
        Self {
            completion_id: finding.completion_id.clone(),
            decision: Some(finding.decision.clone()),
            outcome: Some(report.outcome.name(report.rescued.is_some()).to_owned()),
            events: report.events.clone(),
            delivered: finding.delivered.as_ref().map(Text::of),
            ..incident.about(report.exchange, &report.parts)
        }
    }

    pub(crate) fn about(self, exchange: &Exchange, parts: &[Part]) -> Self {
        let (plan, config) = (&exchange.plan, &exchange.generation.config);
        let answer = |part: &Part| {
            let (reasoning, content) = &part.handed;
            let is_handed = plan.keep_requests && !(reasoning.is_empty() && content.is_empty());
            let handed = || Text {
                reasoning: reasoning.clone(),
                content: content.clone(),
                ..Text::default()
            };
            Answer {
                backend: part.backend.name().to_owned(),
                engine: part.backend.profile().engine.clone(),
                finish: part.answer.finish.map(|finish| finish.name().to_owned()),
                steered: part.is_nudged,
                scores: None,
                text: plan.keep_requests.then(|| Text::of(&part.answer)),
                handed: is_handed.then(handed),
            }
        };
        Self {
            began: SystemTime::now().checked_sub(exchange.arrived.elapsed()).map(time_text),
            request_id: Some(exchange.id.clone()),
            trace_id: exchange.trace_id().map(str::to_owned),
            route: Some(exchange.path().to_owned()),
            stream: Some(exchange.request.info.stream),
            rules: plan.rules.iter().map(|&rule| config.rule_label(rule).into_owned()).collect(),
            client: plan.client.as_deref().map(str::to_owned),
            answers: parts.iter().map(answer).collect(),
            ..self
        }
    }

    /// The error says what is wrong with the file.
    pub fn parse(json: &[u8]) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u64,
        }
        let not_one = |error| format!("it is no incident: {error}");
        let json = plumbline_common::text::without_bom(json);
        match serde_json::from_slice(json).map_err(not_one)? {
            Versioned { version: ..=FORMAT_VERSION } => {
                serde_json::from_slice(json).map_err(not_one)
            }
            Versioned { version } => Err(format!(
                "the incident has format version {version}, which is newer than this Plumbline"
            )),
        }
    }

    pub fn has_text(&self) -> bool {
        self.request.is_some()
            || self.delivered.is_some()
            || self.answers.iter().any(|it| it.text.is_some())
    }

    pub fn remove_text(&mut self, why: &str) {
        if self.has_text() {
            (self.request, self.delivered, self.left_out) = (None, None, Some(why.to_owned()));
            self.answers.iter_mut().for_each(|it| (it.text, it.handed) = (None, None));
        }
    }

    pub(super) fn text_bytes(&self) -> usize {
        let texts =
            self.answers.iter().flat_map(|it| [&it.text, &it.handed]).chain([&self.delivered]);
        texts.flatten().flat_map(Text::passages).map(|(_, text)| text.len()).sum()
    }

    /// Whether it rests on Plumbline's own questions.
    pub fn is_of_an_exam(&self) -> bool {
        let has_failed =
            |exam: &Value| ["diverges", "garbage", "broken"].iter().any(|it| exam["grade"] == *it);
        self.kind == "conviction"
            && (self.request_id.is_none() || self.exam.as_ref().is_some_and(has_failed))
    }
}

impl Text {
    pub(crate) fn of(generated: &Generated) -> Self {
        let calls = generated.calls.iter();
        Self {
            reasoning: generated.reasoning.clone(),
            content: generated.content.clone(),
            calls: calls
                .map(|it| Call { name: it.name.clone(), arguments: it.arguments.clone() })
                .collect(),
            shortened: generated.is_shortened(),
        }
    }

    /// Its reasoning, its content, and each call's arguments under the tool's name.
    pub fn passages(&self) -> impl Iterator<Item = (String, &str)> {
        let calls = self
            .calls
            .iter()
            .map(|call| (format!("call of {}", call.name), call.arguments.as_str()));
        [("reasoning".to_owned(), &*self.reasoning), ("content".to_owned(), &self.content)]
            .into_iter()
            .chain(calls)
    }
}

pub(crate) fn scores(assessment: &Assessment) -> Value {
    let rounded = |nats: f64| (nats * 100.0).round() / 100.0 + 0.0;
    let first_token = assessment.first_token.as_ref().map(
        |first| json!({"kl": first.divergence.kl, "largest_gap": first.divergence.largest_gap}),
    );
    let answer = assessment.answer.as_ref().ok().map(|answer| {
        let evidence = &answer.evidence;
        json!({
            "evidence": evidence.peak,
            "onset": evidence.onset,
            "impossible_at": evidence.impossible,
            "ignored_stop_at": answer.ignored_stop,
            "gaps": Vec::from_iter(evidence.tokens.iter().map(|token| rounded(token.gap))),
        })
    });
    json!({
        "score": assessment.score(),
        "tolerance": assessment.noise.tolerance,
        "first_token": first_token,
        "answer": answer,
    })
}

pub(super) fn time_text(time: SystemTime) -> String {
    humantime::format_rfc3339_millis(time).to_string()
}
