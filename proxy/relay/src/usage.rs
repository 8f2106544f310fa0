//! Counts tokens where no backend's `usage` does, because an answer was moved or ended early.

use std::sync::Arc;

use plumbline_fleet::backend::{Backend, PREFILL_TIMEOUT};
use plumbline_fleet::model::Model;
use plumbline_fleet::tokenize;
use plumbline_protocol::event::Payload;
use plumbline_protocol::think::Stretch;
use plumbline_request::exchange::{Exchange, Overrides};

/// The model, if its tokenizer is the one that this request meets.
pub fn model_of(exchange: &Exchange) -> Option<&Model> {
    exchange.generation.model.as_deref().filter(|_| !exchange.names_other_model())
}

/// The tokens of an answer's `text`, by the model's tokenizer or else the backend's.
pub async fn ids_of(exchange: &Exchange, backend: &Backend, text: &str) -> Option<Vec<u32>> {
    match model_of(exchange) {
        _ if text.is_empty() => Some(Vec::new()),
        Some(model) if exchange.request.chat.shows_control_tokens() => {
            model.encode(text.to_owned()).await
        }
        Some(model) => model.encode_answer(vec![Stretch::Text(text.to_owned())]).await,
        None => ids_by_backend(exchange, backend, text).await,
    }
}

/// A backend turns the spelling of a control token into that token.
pub async fn ids_by_backend(
    exchange: &Exchange,
    backend: &Backend,
    text: &str,
) -> Option<Vec<u32>> {
    let name = backend.config.model.as_ref().unwrap_or(&exchange.request.info.model);
    tokenize::text_ids(backend, exchange.credentials(), name, text).await
}

pub async fn tokens_in(exchange: &Exchange, backend: &Backend, text: &str) -> Option<u64> {
    Some(ids_of(exchange, backend, text).await?.len() as u64)
}

/// The tokens in the client's own prompt, as `backend` counts them.
///
/// A stream that is dropped never reports them, and a continuation reports a longer prompt.
pub async fn prompt_tokens(exchange: &Arc<Exchange>, backend: &Arc<Backend>) -> Option<u64> {
    let mut tokens = ask_one_token(exchange, backend, false).await;
    if tokens.is_none() && exchange.has_chat_equivalent() {
        tokens = ask_one_token(exchange, backend, true).await;
    }
    match tokens {
        Some(tokens) => Some(tokens),
        None => exchange.prompt().await.map(|prompt| prompt.token_ids.len() as u64),
    }
}

async fn ask_one_token(
    exchange: &Arc<Exchange>,
    backend: &Arc<Backend>,
    as_chat: bool,
) -> Option<u64> {
    let reply = exchange.ask_one_token(backend, as_chat, PREFILL_TIMEOUT).await;
    let reply = reply.filter(|reply| reply.status.is_success())?;
    let format = exchange.format_of(Overrides { as_chat, ..Overrides::default() });
    match format.reader(&exchange.request.info, &exchange.as_it_came().content).whole(&reply.body) {
        Payload::Chunk(chunk) => Some(chunk.usage?.prompt_tokens),
        _ => None,
    }
}
