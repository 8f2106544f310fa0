//! Says where a backend's prompt leaves the canonical one.

use plumbline_canonicalizer::{Prompt, Tokenizer};
use plumbline_protocol::json::RequestJson;

use crate::model::Model;
use crate::profile::Profile;

/// Tokens shown on each side of the first difference.
const CONTEXT_TOKENS: usize = 4;

/// What a backend says of the prompt that it used.
#[derive(Clone)]
pub enum Reported {
    Ids(Vec<u32>),
    Count(usize),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PromptMatch {
    Same,
    /// The same text in other tokens. Healthy servers do this.
    Split,
    /// An image has another number of tokens.
    Placeholders,
    Text,
    /// The lengths differ, and the backend tells no more.
    Count,
}

impl PromptMatch {
    pub fn agrees(self) -> bool {
        matches!(self, Self::Same | Self::Split)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Same => "same",
            Self::Split => "split",
            Self::Placeholders => "placeholders",
            Self::Text => "text",
            Self::Count => "count",
        }
    }
}

impl Reported {
    pub fn means(&self) -> &'static str {
        match self {
            Self::Ids(_) => "ids",
            Self::Count(_) => "count",
        }
    }

    /// Empty if it told only a count.
    fn ids(&self) -> &[u32] {
        match self {
            Self::Ids(ids) => ids,
            Self::Count(_) => &[],
        }
    }

    pub fn compare(&self, prompt: &Prompt, tokenizer: &Tokenizer) -> PromptMatch {
        let mut accepted = [&prompt.token_ids].into_iter().chain(&prompt.exif_alternative);
        let theirs = match self {
            Self::Count(count) if accepted.any(|ids| ids.len() == *count) => {
                return PromptMatch::Same;
            }
            Self::Count(_) => return PromptMatch::Count,
            Self::Ids(theirs) => theirs,
        };
        if accepted.clone().any(|ours| ours == theirs) {
            PromptMatch::Same
        } else if accepted.any(|ours| spelling(ours, tokenizer).eq(spelling(theirs, tokenizer))) {
            PromptMatch::Split
        } else if prompt.media > 0 && runs(&prompt.token_ids).eq(runs(theirs)) {
            PromptMatch::Placeholders
        } else {
            PromptMatch::Text
        }
    }

    /// The difference in a sentence. Without `show_text`, only markup and whitespace are spelt
    /// out: an id gives a word away as surely as its text does.
    pub fn describe(&self, prompt: &Prompt, tokenizer: &Tokenizer, show_text: bool) -> String {
        let ours = &prompt.token_ids;
        let theirs = match self {
            Self::Count(count) => return format!("{count} prompt tokens, expected {}", ours.len()),
            Self::Ids(theirs) => theirs,
        };
        let at = ours.iter().zip(theirs).take_while(|(ours, theirs)| ours == theirs).count();
        let spell = |&id: &u32| {
            let text = String::from_utf8_lossy(tokenizer.token_bytes(id).unwrap_or_default());
            let is_safe = show_text || tokenizer.is_special(id) || text.trim().is_empty();
            if is_safe { format!("{id}:{text:?}") } else { "<text>".to_owned() }
        };
        let window = |ids: &[u32], from: usize, count: usize| {
            ids.iter().skip(from).take(count).map(spell).collect::<Vec<_>>().join(" ")
        };
        format!(
            "token {at} differs after [{}]: expected [{}], backend has [{}] ({} tokens, expected {})",
            window(ours, at.saturating_sub(CONTEXT_TOKENS), at.min(CONTEXT_TOKENS)),
            window(ours, at, CONTEXT_TOKENS),
            window(theirs, at, CONTEXT_TOKENS),
            theirs.len(),
            ours.len(),
        )
    }
}

impl Model {
    /// How a backend's prompt agrees with one of the others that a healthy server may make of
    /// `request`. An error leaves that open.
    pub(crate) async fn match_variant(
        &self,
        request: &RequestJson,
        reported: &Reported,
    ) -> Result<Option<PromptMatch>, String> {
        if !self.has_variants() {
            return Ok(None);
        }
        let (mut request, reported) = (request.clone(), reported.clone());
        self.work(move |canonicalizer| {
            request.respell();
            let json = request.to_bytes();
            let variants = canonicalizer.variants(str::from_utf8(&json)?, reported.ids());
            let mut all = variants.map(|it| reported.compare(&it, canonicalizer.tokenizer()));
            Ok(all.find(|matching| matching.agrees()))
        })
        .await
    }

    /// Compares the prompt that a backend made of `request` by itself with the canonical one.
    ///
    /// `None` if they differ and that proves nothing: a maker's format leaves it to each server how
    /// a request becomes a conversation, and only vLLM's way is known.
    pub async fn judge(
        &self,
        request: &RequestJson,
        prompt: &Prompt,
        reported: &Reported,
        profile: &Profile,
    ) -> Option<PromptMatch> {
        let matching = reported.compare(prompt, self.tokenizer());
        if matching.agrees() {
            return Some(matching);
        }
        let variant = self.match_variant(request, reported).await.ok()?;
        // vLLM has a flag that leaves the tools out of such a prompt.
        let may_hide_tools = request.get::<String>("tool_choice").is_some_and(|it| it == "none");
        let is_held = self.format().is_none() || (profile.is_held_to_format && !may_hide_tools);
        variant.or(is_held.then_some(matching))
    }
}

fn spelling<'a>(ids: &'a [u32], tokenizer: &'a Tokenizer) -> impl Iterator<Item = &'a u8> {
    ids.iter().flat_map(|&id| tokenizer.token_bytes(id).unwrap_or(b"\xFF"))
}

fn runs(ids: &[u32]) -> impl Iterator<Item = Option<&u32>> {
    ids.chunk_by(PartialEq::eq).map(<[u32]>::first)
}
