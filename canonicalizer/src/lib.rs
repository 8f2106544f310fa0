//! Model files, chat templates, tokens and placeholders, exactly as Hugging Face has them.
//!
//! [`ModelFiles`] finds a model's files. From them a [`Canonicalizer`] turns chat requests into
//! [`Prompt`]s: the text that transformers would render, or the maker's own encoder where a model
//! has one, as ids, with each image's placeholder expanded as its processor would.
//!
//! ```no_run
//! use plumbline_canonicalizer::{Canonicalizer, ModelFiles, Settings};
//!
//! let files = ModelFiles::open("HuggingFaceTB/SmolLM2-135M-Instruct")?;
//! let canonicalizer = Canonicalizer::load(&files, Settings::default())?;
//! let request = r#"{"messages": [{"role": "user", "content": "Hi"}]}"#;
//! let prompt = canonicalizer.canonicalize(request)?;
//! println!("{:?}", prompt.token_ids);
//! # Ok::<(), plumbline_canonicalizer::Error>(())
//! ```
//!
//! Everything blocks, and everything is `Send + Sync`. Only [`ModelFiles`] uses the network: no
//! URL in a request is ever fetched.

mod canonicalizer;
mod chat;
mod error;
mod files;
mod format;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod profile;
mod prompt;
mod request;
mod tokenizer;
mod vision;

pub use canonicalizer::{Canonicalizer, Options, Settings};
pub use error::Error;
pub use files::ModelFiles;
pub use format::FormatName;
pub use plumbline_jinja::LocalTime;
pub use prompt::{Grid, Placeholder, Prompt};
pub use request::image_urls;
pub use tokenizer::Tokenizer;
pub use vision::{Cut, ImageSettings, data_url_bytes};
