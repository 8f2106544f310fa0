//! Asks a server which release it is, for incident reports.

use std::time::Duration;

use plumbline_config::Dialect;
use plumbline_protocol::dialect::DialectTable;

use crate::backend::{Backend, Credentials};

const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_CHARS: usize = 64;

/// The server's name, and its version if it tells.
pub async fn engine(backend: &Backend) -> String {
    let dialect = backend.dialect();
    let (path, field) = match dialect {
        Dialect::Vllm | Dialect::Trtllm => ("/version", "version"),
        Dialect::Sglang => ("/server_info", "version"),
        Dialect::Llamacpp => ("/props", "build_info"),
        Dialect::Edgellm | Dialect::Plumbline | Dialect::Openai => {
            return dialect.name().to_owned();
        }
    };
    let reply = backend.call(Credentials::Probe, path, None, TIMEOUT).await.ok();
    let json = reply.and_then(|reply| reply.json()).unwrap_or_default();
    let version = json[field].as_str().unwrap_or_default().chars().filter(char::is_ascii_graphic);
    format!("{} {}", dialect.name(), version.take(MAX_CHARS).collect::<String>())
        .trim_end()
        .to_owned()
}
