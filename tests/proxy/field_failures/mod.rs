//! The public bug reports that Plumbline exists for.

mod bad_upgrade_speech;
mod nan_logits;
mod reordered_images;
mod slow_drift;
mod wrong_template;

/// The `tokenizer.json` of Qwen2 to Qwen3-VL.
fn qwen_tokenizer() -> String {
    let path = std::env::var("PLUMBLINE_QWEN_TOKENIZER").expect("set PLUMBLINE_QWEN_TOKENIZER");
    std::fs::read_to_string(path).unwrap()
}
