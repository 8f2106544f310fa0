//! Counts tokens where no backend's `usage` does, because an answer was moved or ended early.

use crate::backend::Backend;
use crate::dialect;
use crate::exchange::Exchange;

/// The tokens in `text`, by the model's tokenizer or else the backend's.
pub async fn tokens_in(exchange: &Exchange, backend: &Backend, text: &str) -> Option<u64> {
    if text.is_empty() {
        return Some(0);
    }
    if let Some(model) = exchange.shared.model.as_ref().filter(|_| exchange.canonical.is_some()) {
        return model.encode(text.to_owned()).await.map(|ids| ids.len() as u64);
    }
    let name = backend.config.model.as_ref().unwrap_or(&exchange.asked.model);
    dialect::count_tokens(backend, exchange.sender(), name, text).await
}

/// The tokens in the client's own prompt, as `backend` counts them.
///
/// A stream that is dropped never reports them, and a continuation reports a longer prompt.
pub async fn prompt_tokens(exchange: &Exchange, backend: &Backend) -> Option<u64> {
    let mut request = exchange.request_for(backend).await.ok()?;
    request.ask_one_token();
    // NaN logprobs would turn the answer into an error.
    request.retain(|field| !field.contains("logprobs"));
    match backend.prompt_tokens(exchange.sender(), &request).await {
        Some(tokens) => Some(tokens),
        None => exchange.prompt().await.map(|prompt| prompt.token_ids.len() as u64),
    }
}
