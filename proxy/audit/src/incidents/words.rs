//! An incident in plain words, for the terminal, the pages and bug reports. No user's text is in them.

use serde_json::Value;

use super::Incident;
use crate::scoring::WRONG_SCORE;

impl Incident {
    /// Each that it has, with its name.
    pub fn facts(&self) -> Vec<(&'static str, String)> {
        let route = self.route.as_ref().map(|route| {
            if self.stream == Some(true) { format!("{route}, streamed") } else { route.clone() }
        });
        let facts = [
            ("Kind", Some(format!("{} ({})", self.kind, self.reason))),
            ("Time", Some(self.time.clone())),
            ("Request arrived", self.began.clone()),
            ("Backend", Some(self.backend.clone())),
            ("Engine", Some(self.engine.clone())),
            ("Model", self.model.clone()),
            ("Model revision", self.model_revision.clone()),
            ("Route", route),
            ("Outcome", self.outcome.clone()),
            ("Rules", Some(self.rules.join(", "))),
            ("Client", self.client.clone()),
            ("Request id", self.request_id.clone()),
            ("Answer id", self.completion_id.clone()),
            ("Trace id", self.trace_id.clone()),
        ];
        facts
            .into_iter()
            .filter_map(|(name, value)| Some((name, value.filter(|it| !it.is_empty())?)))
            .collect()
    }

    /// What happened, in order, and what the reference made of it.
    pub fn findings(&self) -> Vec<String> {
        self.findings_naming(str::to_owned)
    }

    /// The same, with what `name` makes of each backend's name.
    pub fn findings_naming(&self, name: impl Fn(&str) -> String) -> Vec<String> {
        let mut lines = Vec::from_iter(self.events.iter().map(|it| describe_event(it, &name)));
        let of_answers =
            self.answers.iter().filter_map(|it| Some((&it.backend, it.scores.as_ref()?)));
        for (backend, scores) in self.scores.iter().map(|it| (&self.backend, it)).chain(of_answers)
        {
            lines.push(format!(
                "The reference on the answer of {}: {}.",
                name(backend),
                describe_scores(scores)
            ));
        }
        if let Some(exam) = &self.exam {
            lines.push(format!("The exam's grade is `{}`.", word(&exam["grade"])));
            for question in exam["questions"].as_array().into_iter().flatten() {
                let scores = if question["scores"].is_null() {
                    "not scored".into()
                } else {
                    describe_scores(&question["scores"])
                };
                let loops = if question["degenerate"] == true {
                    "; the answer loops or is empty"
                } else {
                    ""
                };
                lines.push(format!("Question `{}`: {scores}{loops}.", word(&question["name"])));
            }
            lines.extend(
                (exam["breaks_answers"] == true)
                    .then(|| "It broke answers that a peer gets right.".into()),
            );
            lines.extend(
                exam["baseline"].as_array().into_iter().flatten().map(|it| word(it).to_owned()),
            );
        }
        lines
    }
}

fn word(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn describe_event(event: &Value, name: &impl Fn(&str) -> String) -> String {
    let when =
        event["after_ms"].as_f64().map_or(String::new(), |ms| format!("After {:.2} s, ", ms / 1e3));
    let (backend, channel) = (
        name(word(&event["backend"])),
        event["channel"].as_str().unwrap_or("answer").replace('_', " "),
    );
    let choice = event["choice"]
        .as_u64()
        .filter(|&it| it > 0)
        .map_or(String::new(), |it| format!(" of choice {it}"));
    if let Some(kind) = event["loop"].as_str() {
        let (level, onset) = (word(&event["level"]), &event["onset"]);
        format!(
            "{when}a loop ({kind}) of {backend} was {level}, from character {onset} of the {channel}{choice}."
        )
    } else if let Some(kind) = event["broken"].as_str() {
        format!("{when}the answer of {backend} was broken ({kind}): {}.", word(&event["detail"]))
    } else {
        let seam = event["seam"]
            .as_u64()
            .map_or(String::new(), |at| format!(" at character {at} of the {channel}{choice}"));
        let (to, from) = (name(word(&event["to"])), name(word(&event["from"])));
        format!(
            "{when}{to} took over from {from}{seam}, by `{}`. The cause was `{}`.",
            word(&event["method"]),
            word(&event["cause"])
        )
    }
}

fn describe_scores(scores: &Value) -> String {
    let number = |pointer| scores.pointer(pointer).and_then(Value::as_f64);
    let score = number("/score").unwrap_or(0.0);
    let mut parts = vec![format!(
        "score {score:.2}, which is {}",
        if score >= WRONG_SCORE { "wrong" } else { "sound" }
    )];
    match number("/first_token/largest_gap").zip(number("/tolerance")) {
        Some((gap, tolerance)) => parts.push(format!(
            "the first token is {gap:.2} nats off, where rounding explains {tolerance:.2}"
        )),
        None if scores["first_token"].is_object() => {
            parts.push("the first token's logprobs are NaN".into())
        }
        None => {}
    }
    parts.extend(
        number("/answer/onset")
            .filter(|_| score > 0.0 && number("/answer/evidence") > Some(5.0))
            .map(|at| format!("it diverges from token {at} on")),
    );
    parts.extend(
        number("/answer/impossible_at")
            .map(|at| format!("no sampler could have chosen token {at}")),
    );
    parts.extend(
        number("/answer/ignored_stop_at")
            .map(|at| format!("it went on past the end of its turn at token {at}")),
    );
    parts.join("; ")
}
