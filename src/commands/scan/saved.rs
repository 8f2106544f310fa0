//! Takes the texts out of saved responses, so that their framing isn't scanned as if a model wrote it.

use plumbline_guard::{Channel, Prompt};
use plumbline_proxy::saved::{SavedAnswer, answers_in, answers_in_stream};
use serde_json::value::RawValue;

use super::simulation::Simulation;

/// What one guard would watch: an answer's reasoning, its content or one call's arguments.
pub struct Passage {
    pub title: Option<String>,
    pub id: Option<String>,
    pub channel: Channel,
    pub text: String,
    pub prompt: Option<Prompt>,
    pub is_cut: bool,
}

impl Passage {
    /// `prompt` is for one that was saved without its own.
    pub fn simulate(&self, prompt: &Prompt) -> Simulation {
        Simulation::of(
            &self.text,
            self.channel,
            self.prompt.as_ref().unwrap_or(prompt).clone(),
            self.is_cut,
        )
    }
}

/// `None` if it is no stream and doesn't begin with a saved answer, and so is an answer itself.
pub fn in_text(text: &str) -> Option<Vec<Passage>> {
    if let Some(answers) = answers_in_stream(text) {
        return Some(passages(answers));
    }
    let mut rows = Vec::new();
    for value in serde_json::Deserializer::from_str(text).into_iter::<&RawValue>() {
        let Ok(value) = value else {
            rows = text.lines().collect();
            break;
        };
        let items: Vec<&RawValue> = serde_json::from_str(value.get()).unwrap_or(vec![value]);
        rows.extend(items.into_iter().map(RawValue::get));
    }
    let mut answers = answers_in(rows.first()?)?;
    for (number, row) in rows.iter().enumerate().skip(1).filter(|(_, row)| !row.trim().is_empty()) {
        match answers_in(row) {
            Some(more) => answers.extend(more),
            None => eprintln!("warning: row {} holds no answer, and is left out", number + 1),
        }
    }
    Some(passages(answers))
}

pub fn passages(answers: Vec<SavedAnswer>) -> Vec<Passage> {
    let mut all = Vec::new();
    for (number, SavedAnswer { id, prompt, reasoning, content, calls, is_cut }) in
        (1..).zip(answers)
    {
        let calls = calls.into_iter().map(|call| (Channel::ToolArguments, call.arguments));
        let texts =
            [(Channel::Reasoning, reasoning), (Channel::Content, content)].into_iter().chain(calls);
        let mut texts: Vec<_> = texts.filter(|(_, text)| !text.is_empty()).collect();
        if texts.is_empty() {
            texts.push((Channel::Content, String::new()));
        }
        let (name, prompt, count) = (
            id.clone().unwrap_or(format!("answer {number}")),
            prompt.map(Prompt::new),
            texts.len(),
        );
        all.extend((1..).zip(texts).map(|(place, (channel, text))| Passage {
            title: Some(format!("{name}, {}", channel.name())),
            id: id.clone(),
            channel,
            text,
            prompt: prompt.clone(),
            is_cut: is_cut && place == count,
        }));
    }
    all
}
