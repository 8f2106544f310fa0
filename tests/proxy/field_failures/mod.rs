//! The public bug reports that Plumbline exists for.

mod nan_logits;
mod reordered_images;
mod slow_drift;
mod wrong_template;

use crate::support::Model;

/// [`Model::chatml`] with the vocabulary of Qwen2 to Qwen3-VL.
fn qwen() -> Model {
    let path = std::env::var("PLUMBLINE_QWEN_TOKENIZER").expect("set PLUMBLINE_QWEN_TOKENIZER");
    Model::chatml_with(&std::fs::read_to_string(path).unwrap())
}
