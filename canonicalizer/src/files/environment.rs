//! The variables that `huggingface_hub` reads, with its defaults and its order of precedence.

use std::env;
use std::path::PathBuf;
use std::time::Duration;

use hyper_util::client::proxy::matcher::Matcher;
use plumbline_common::text::{read_text, trim_bom};
use ureq::Proxy;
use ureq::http::Uri;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
/// People set enormous timeouts to mean "never"; a clock can't add those.
const MAX_TIMEOUT: Duration = Duration::from_secs(24 * 3600);
const MAX_TOKEN_BYTES: u64 = 1 << 20;

pub struct Environment {
    pub cache: PathBuf,
    pub endpoint: String,
    pub token: Option<String>,
    pub offline: bool,
    pub progress: bool,
    pub metadata_timeout: Duration,
    pub download_timeout: Duration,
}

impl Environment {
    pub fn read() -> Self {
        let home = path("HF_HOME").unwrap_or_else(|| {
            path("XDG_CACHE_HOME").unwrap_or_else(|| user_home().join(".cache")).join("huggingface")
        });
        let endpoint = text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let token = text("HF_TOKEN").or_else(|| text("HUGGING_FACE_HUB_TOKEN")).or_else(|| {
            let file = path("HF_TOKEN_PATH").unwrap_or_else(|| home.join("token"));
            read_text(&file, MAX_TOKEN_BYTES).ok().as_deref().and_then(trimmed)
        });
        Self {
            cache: path("HF_HUB_CACHE")
                .or_else(|| path("HUGGINGFACE_HUB_CACHE"))
                .unwrap_or_else(|| home.join("hub")),
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            token: token.filter(|_| !flag("HF_HUB_DISABLE_IMPLICIT_TOKEN")),
            offline: flag("HF_HUB_OFFLINE") || flag("TRANSFORMERS_OFFLINE"),
            progress: !flag("HF_HUB_DISABLE_PROGRESS_BARS"),
            metadata_timeout: seconds("HF_HUB_ETAG_TIMEOUT"),
            download_timeout: seconds("HF_HUB_DOWNLOAD_TIMEOUT"),
        }
    }

    /// As Python reads the variables: a scheme's own comes before `ALL_PROXY`.
    pub fn proxy_for(&self, url: &str) -> Result<Option<Proxy>, ureq::Error> {
        let either = |name: &str| text(name).or_else(|| text(&name.to_uppercase()));
        let uri: Uri = url.parse().map_err(|_| ureq::Error::BadUri(url.into()))?;
        let own = if uri.scheme_str() == Some("https") { "https_proxy" } else { "http_proxy" };
        let Some(proxy) = either(own).or_else(|| either("all_proxy")) else { return Ok(None) };
        let exceptions = either("no_proxy").unwrap_or_default();
        // It is asked only about the exceptions, since it would drop a proxy's credentials.
        let matcher = Matcher::builder().all("http://proxy").no(&*exceptions).build();
        let is_exempt = exceptions == "*" || matcher.intercept(&uri).is_none();
        (!is_exempt).then(|| Proxy::new(&proxy)).transpose()
    }
}

fn trimmed(value: &str) -> Option<String> {
    Some(trim_bom(value).trim().to_owned()).filter(|value| !value.is_empty())
}

fn text(name: &str) -> Option<String> {
    trimmed(&env::var(name).ok()?)
}

fn flag(name: &str) -> bool {
    text(name).is_some_and(|value| ["1", "ON", "YES", "TRUE"].contains(&&*value.to_uppercase()))
}

fn seconds(name: &str) -> Duration {
    let seconds = text(name).and_then(|value| value.parse().ok()).filter(|&seconds| seconds > 0);
    seconds.map_or(DEFAULT_TIMEOUT, Duration::from_secs).min(MAX_TIMEOUT)
}

fn path(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(env::var_os(name).filter(|value| !value.is_empty())?);
    Some(path.strip_prefix("~").map(|rest| user_home().join(rest)).unwrap_or(path))
}

fn user_home() -> PathBuf {
    env::home_dir().unwrap_or_else(env::temp_dir)
}
