//! Finds text in an answer that a server's tokenizer would turn into a control token.
//!
//! A model can spell `<|im_end|>` letter by letter. Handed back as text, that would end its turn.

use futures_util::future::join_all;
use plumbline_fleet::backend::Backend;
use plumbline_net::offload::offload;
use plumbline_protocol::control_tokens::{MAX_BYTES, candidates, is_common};
use plumbline_request::exchange::Exchange;

use crate::usage;

/// Words that a backend is asked about, each in a request. Any more are judged by their shape.
const MAX_QUESTIONS: usize = 16;

/// Whether `text` has one, or completes one that the text `before` it begins.
pub async fn any_in(exchange: &Exchange, backend: &Backend, before: &str, text: &str) -> bool {
    let before = &before[before.floor_char_boundary(before.len().saturating_sub(MAX_BYTES))..];
    if let Some(model) = usage::model_of(exchange) {
        let found = model.control_tokens_in([before, text].concat()).await;
        return found != Some(0)
            && (found.is_none() || found != model.control_tokens_in(before.to_owned()).await);
    }
    let begun = before.rfind(['<', '[']).map_or("", |at| &before[at..]);
    let text = [if begun.contains(['>', ']']) { "" } else { begun }, text].concat();
    let size = text.len();
    let first_words = move || {
        Vec::from_iter(candidates(&text).into_iter().take(MAX_QUESTIONS + 1).map(str::to_owned))
    };
    let words = offload(size, first_words).await;
    let judge = |at: usize| {
        let word = &words[at];
        async move {
            let mut tokens = None;
            if at < MAX_QUESTIONS {
                tokens = usage::ids_by_backend(exchange, backend, word).await.map(|ids| ids.len());
            }
            // Some tokenizers put a space of its own before a text.
            if is_common(word) {
                tokens.is_none_or(|tokens| tokens <= 2)
            } else {
                tokens == Some(1)
            }
        }
    };
    join_all((0..words.len()).map(judge)).await.contains(&true)
}
