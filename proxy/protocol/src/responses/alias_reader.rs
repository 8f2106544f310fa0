//! Turns the calls in a chat answer back into those of the tools that the client named.

use std::collections::BTreeMap;

use crate::aliases::Alias;
use crate::chat::Chat;
use crate::event::{Payload, Reader};

/// Reads the chat route's answer to an equivalent.
pub struct AliasReader {
    aliases: BTreeMap<String, Alias>,
    /// Of the calls to custom tools, by their indexes.
    inputs: BTreeMap<usize, Input>,
}

/// The one string in a call's arguments, as it comes.
#[derive(Default)]
struct Input {
    unread: String,
    has_begun: bool,
    has_ended: bool,
}

impl AliasReader {
    pub fn new(aliases: &[Alias]) -> Self {
        let aliases = aliases.iter().map(|alias| (alias.chat_name(), alias.clone())).collect();
        Self { aliases, inputs: BTreeMap::new() }
    }

    fn turn_back(&mut self, mut payload: Payload) -> Payload {
        let Payload::Chunk(chunk) = &mut payload else { return payload };
        for call in chunk.deltas.iter_mut().flat_map(|delta| &mut delta.calls) {
            if let Some(alias) = self.aliases.get(&call.name) {
                alias.apply(call);
                if alias.is_custom {
                    self.inputs.entry(call.index).or_default();
                }
            }
            if let Some(input) = self.inputs.get_mut(&call.index) {
                call.arguments = input.read(&call.arguments);
            }
        }
        payload
    }
}

impl Reader for AliasReader {
    fn event(&mut self, data: &[u8]) -> Payload {
        self.turn_back(Chat.event(data))
    }

    fn whole(&mut self, body: &[u8]) -> Payload {
        self.turn_back(Reader::whole(&mut Chat, body))
    }
}

impl Input {
    fn read(&mut self, piece: &str) -> String {
        if self.has_ended {
            return String::new();
        }
        self.unread.push_str(piece);
        if !self.has_begun {
            let value = self.unread.split_once(':').and_then(|(_, value)| value.split_once('"'));
            let Some((_, text)) = value else { return String::new() };
            (self.unread, self.has_begun) = (text.to_owned(), true);
        }
        let (bytes, mut end) = (self.unread.as_bytes(), 0);
        while !self.has_ended {
            let length = match bytes[end..] {
                [b'\\', b'u', b'd' | b'D', b'8' | b'9' | b'a' | b'b' | b'A' | b'B', ..] => 12,
                [b'\\', b'u', ..] => 6,
                [b'\\', ..] => 2,
                _ => 1,
            };
            if end + length > bytes.len() {
                break;
            }
            self.has_ended = bytes[end] == b'"';
            end += if self.has_ended { 0 } else { length };
        }
        let text: String = self.unread.drain(..self.unread.floor_char_boundary(end)).collect();
        serde_json::from_str(&format!("\"{text}\"")).unwrap_or(text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_input_comes_out_whole_however_it_is_split() {
        let arguments = r#"{"input": "a \"b\"\né \u00e9 \ud83c\udf0a\\", "other": "x"}"#;
        let chars: Vec<char> = arguments.chars().collect();
        for size in 1..chars.len() {
            let mut input = Input::default();
            let pieces = chars.chunks(size).map(|piece| input.read(&String::from_iter(piece)));
            assert_eq!(String::from_iter(pieces), "a \"b\"\né é 🌊\\");
        }
    }
}
