//! Model files, chat templates, tokens and placeholders, exactly as Hugging Face has them.
