//! Mistral's encoder first merges neighbouring messages of one role, and their texts.

use foldhash::HashMap;

use crate::format::conversation::{Call, Message, Part, Role};

/// Mistral's ids have this many characters, and vLLM keeps the last so many of a longer one.
pub const ID_CHARS: usize = 9;
const BETWEEN_MESSAGES: &str = "\n\n";

pub struct Turn<'a> {
    pub role: Role,
    /// No text is empty, and no two are neighbours.
    pub chunks: Vec<Chunk<'a>>,
    pub calls: Vec<Call<'a>>,
    pub call_id: &'a str,
}

pub enum Chunk<'a> {
    Text(String),
    Thought { text: &'a str, is_closed: bool },
    Image(usize),
}

impl Chunk<'_> {
    pub fn image(&self) -> Option<usize> {
        match self {
            Self::Image(index) => Some(*index),
            _ => None,
        }
    }
}

impl<'a> Turn<'a> {
    fn of(version: u32, role: Role, messages: &[Message<'a>]) -> Self {
        let between_parts = if version < 15 { BETWEEN_MESSAGES } else { "" };
        let mut chunks = Vec::new();
        for message in messages {
            chunks.extend(message.reasoning.map(|text| Chunk::Thought { text, is_closed: true }));
            let mut gap = BETWEEN_MESSAGES;
            for part in &message.parts {
                match (*part, chunks.last_mut()) {
                    (Part::Text(""), _) => continue,
                    (Part::Text(text), Some(Chunk::Text(before))) => before.extend([gap, text]),
                    (Part::Text(text), _) => chunks.push(Chunk::Text(text.to_owned())),
                    (Part::Thought { text, is_closed }, _) => {
                        chunks.push(Chunk::Thought { text, is_closed })
                    }
                    (Part::Image(index), _) => chunks.push(Chunk::Image(index)),
                }
                gap = between_parts;
            }
        }
        if role == Role::User && matches!(chunks[..], [Chunk::Text(_), Chunk::Image(_)]) {
            chunks.swap(0, 1);
        }
        let calls = messages.iter().flat_map(|message| &message.calls);
        let calls = calls.map(|call| Call { id: short(call.id), ..*call }).collect();
        Self { role, chunks, calls, call_id: messages.first().map_or("", |it| short(it.call_id)) }
    }

    pub fn only_text(&self) -> Option<&str> {
        match &self.chunks[..] {
            [] => Some(""),
            [Chunk::Text(text)] => Some(text),
            _ => None,
        }
    }
}

/// The turns, and before version 7 the system's messages apart from them.
pub fn of<'a>(version: u32, messages: &[Message<'a>]) -> (Vec<Turn<'a>>, String) {
    let (mut turns, mut system, mut places) = (Vec::new(), Vec::new(), HashMap::default());
    for run in messages.chunk_by(|one, next| one.role == next.role) {
        let role = run[0].role;
        let each = run.chunks(1).map(|message| Turn::of(version, role, message));
        match role {
            Role::System if version < 7 => {
                let given = each.zip(run).filter(|(_, it)| !it.is_blank);
                system.extend(given.filter_map(|(turn, _)| turn.only_text().map(str::to_owned)));
            }
            Role::System | Role::Developer => turns.extend(each),
            Role::Tool => {
                let mut results = Vec::from_iter(each);
                if version >= 11 {
                    results.sort_by_key(|result| places.get(result.call_id).unwrap_or(&usize::MAX));
                }
                turns.extend(results);
            }
            Role::User => turns.push(Turn::of(version, role, run)),
            Role::Assistant => {
                let turn = Turn::of(version, role, run);
                places = turn.calls.iter().enumerate().map(|(at, call)| (call.id, at)).collect();
                turns.push(turn);
            }
        }
    }
    if version < 7 && turns.first().is_none_or(|turn| turn.role != Role::User) {
        turns.insert(0, Turn::of(version, Role::User, &[]));
    }
    (turns, system.join(BETWEEN_MESSAGES))
}

pub fn short(id: &str) -> &str {
    id.char_indices().nth_back(ID_CHARS - 1).map_or(id, |(at, _)| &id[at..])
}
