//! Two questions about one long document: faults in long contexts show in the first, and faults
//! in the prefix cache in the second.

use serde_json::json;

use super::Question;
use crate::context::Audit;

pub const DOCUMENT: &str = "document";
pub const REPEATED: &str = "repeated document";

const TOKENS: usize = 3000;
/// Room for the template, the question and the answer.
const OTHER_TOKENS: usize = 400;
/// In a usual vocabulary.
const TOKENS_PER_ENTRY: usize = 16;
/// A backend that refuses the document is sent half of it, so many times.
const HALVINGS: usize = 2;

/// Asks one and then the other. Gives the last refusal if no length is answered.
pub async fn ask<T, E, F: Future<Output = Result<T, E>>>(
    audit: &Audit,
    model: &str,
    ask: impl Fn(Question) -> F,
) -> Vec<Result<T, E>> {
    let question = |name, entries: usize, text: &str| {
        let content = format!("{}\n{text}", document(entries));
        Question::new(name, model, json!({"messages": [{"role": "user", "content": content}]}))
    };
    let (mut entries, mut halvings) = (entries(audit).await, 0..HALVINGS);
    let first = loop {
        let text = "Quote the first entries of this ledger, and say what it is for.";
        match ask(question(DOCUMENT, entries, text)).await {
            Err(_) if halvings.next().is_some() => entries /= 2,
            Err(refusal) => return vec![Err(refusal)],
            answered => break answered,
        }
    };
    let text = "Describe the goods and the places that this ledger names.";
    vec![first, ask(question(REPEATED, entries, text)).await]
}

async fn entries(audit: &Audit) -> usize {
    const MEASURED: usize = 100;
    let ids = match &audit.generation.model {
        Some(model) => model.encode(document(MEASURED)).await,
        None => None,
    };
    let measured = ids.map_or(MEASURED * TOKENS_PER_ENTRY, |ids| ids.len().max(1));
    let most = audit.reference.max_tokens().unwrap_or(usize::MAX).saturating_sub(OTHER_TOKENS);
    TOKENS.min(most) * MEASURED / measured
}

fn document(entries: usize) -> String {
    let people = ["Marit", "Osei", "Lena", "Tomas", "Priya", "Yusuf", "Ines"];
    let verbs = ["brought", "took", "counted", "sold", "ordered"];
    let goods =
        ["rope", "candles", "flour", "nails", "blankets", "lamp oil", "figs", "salt", "tar"];
    let places = ["cellar", "loft", "boathouse", "pantry", "tower", "shed", "chapel", "yard"];
    let entry = |number: usize| {
        let pick = |words: &[&'static str]| words[(number * number / 3 + number) % words.len()];
        let [person, verb, good, place] = [&people[..], &verbs, &goods, &places].map(pick);
        format!(
            "Entry {number}: {person} {verb} {} boxes of {good} at the {place}.\n",
            2 + number * 7 % 41
        )
    };
    (1..=entries).map(entry).collect()
}
