//! The tags around reasoning, which a server's parser takes out of the text.

/// How one family of models marks its thoughts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tags {
    pub open: &'static str,
    pub close: &'static str,
    /// One token of these models' vocabulary, and of no other's.
    pub marker: &'static str,
    /// What comes before content that no thought precedes.
    before_content: &'static str,
    /// The line breaks before and after each tag, which some parsers take out too.
    gaps: [&'static str; 4],
    /// The tags stay in the text of a server that doesn't parse them. Control tokens don't.
    pub are_text: bool,
}

pub const THINK: Tags =
    Tags { gaps: ["", "\n", "\n", "\n\n"], are_text: true, ..Tags::of("<think>", "</think>") };
/// gpt-oss's.
pub const HARMONY: Tags = Tags {
    marker: "<|channel|>",
    before_content: "<|channel|>final<|message|>",
    ..Tags::of(
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant<|channel|>final<|message|>",
    )
};
/// In the order in which they are looked for, since some vocabularies have `<think>` to spare.
pub const FAMILIES: [Tags; 7] = [
    HARMONY,
    Tags { gaps: ["", "", "\n", ""], ..Tags::of("<|channel>thought\n", "<channel|>") },
    Tags { are_text: true, ..Tags::of("<seed:think>", "</seed:think>") },
    Tags::of("[THINK]", "[/THINK]"),
    Tags::of("<|inner_prefix|>", "<|inner_suffix|>"),
    Tags {
        marker: "<|END_THINKING|>",
        ..Tags::of("<|START_THINKING|>", "<|END_THINKING|><|START_RESPONSE|>")
    },
    THINK,
];

/// A stretch of what the model wrote.
pub enum Stretch {
    Text(String),
    /// A tag, which we have put back.
    Tag(&'static str),
}

impl Stretch {
    pub fn as_str(&self) -> &str {
        match self {
            Self::Text(text) => text,
            Self::Tag(tag) => tag,
        }
    }
}

pub fn joined(stretches: &[Stretch]) -> String {
    stretches.iter().map(Stretch::as_str).collect()
}

impl Tags {
    const fn of(open: &'static str, close: &'static str) -> Self {
        Self { open, close, marker: close, before_content: "", gaps: [""; 4], are_text: false }
    }

    /// With the line breaks that a template has put around `thought`, in a `rendered` answer that
    /// follows `prompt`.
    pub fn spaced_as(mut self, prompt: &str, rendered: &str, thought: &str) -> Self {
        let around = || {
            let (before, after) = rendered.split_once(thought)?;
            let (head, after_open) = before.rsplit_once(self.open)?;
            let (before_close, tail) = after.split_once(self.close)?;
            let after_close = &tail[..tail.len() - tail.trim_start().len()];
            Some([head.strip_prefix(prompt).unwrap_or(""), after_open, before_close, after_close])
        };
        for (gap, found) in self.gaps.iter_mut().zip(around().into_iter().flatten()) {
            *gap = ["", "\n", "\n\n"].into_iter().find(|it| *it == found).unwrap_or(gap);
        }
        self
    }

    /// Whether the template has written the opening tag already.
    pub fn is_open(&self, prompt: &str) -> bool {
        prompt.trim_end().ends_with(self.open.trim_end())
    }

    /// Whether the template has written an empty thought, so that the model doesn't think.
    pub fn is_skipped(&self, prompt: &str) -> bool {
        prompt.trim_end().ends_with(self.close)
    }

    /// Whether `text` ends inside a thought whose tag it has.
    pub fn is_unclosed(&self, text: &str) -> bool {
        text.rsplit_once(self.open).is_some_and(|(_, thought)| !thought.contains(self.close))
    }

    /// The text that the model wrote after `prompt`, from the two parts that a parser made of it.
    pub fn put_back(&self, prompt: &str, reasoning: &str, content: &str) -> String {
        joined(&self.stretches(prompt, reasoning, content, !content.is_empty()))
    }

    /// The same, with the tags apart from the text. `is_closed` says that the reasoning has ended.
    pub fn stretches(
        &self,
        prompt: &str,
        reasoning: &str,
        content: &str,
        is_closed: bool,
    ) -> Vec<Stretch> {
        let text = |parts: &[&str]| Stretch::Text(parts.concat());
        if reasoning.is_empty() {
            let lead = (!content.is_empty()).then_some(Stretch::Tag(self.before_content));
            return lead.into_iter().chain([text(&[content])]).collect();
        }
        let [before_open, after_open, before_close, after_close] = self.gaps;
        let gap = |text: &str, gap| if text.starts_with(char::is_whitespace) { "" } else { gap };
        let is_open = self.is_open(prompt);
        let start = if is_open && prompt.ends_with('\n') { "" } else { gap(reasoning, after_open) };
        let end = if is_closed && !reasoning.ends_with('\n') { before_close } else { "" };
        let mut stretches = Vec::new();
        if !is_open {
            stretches.extend([text(&[before_open]), Stretch::Tag(self.open)]);
        }
        stretches.push(text(&[start, reasoning, end]));
        stretches.extend(is_closed.then_some(Stretch::Tag(self.close)));
        stretches
            .extend((!content.is_empty()).then(|| text(&[gap(content, after_close), content])));
        stretches
    }
}
