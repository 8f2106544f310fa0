//! The two requests made of the Hub: a file's metadata, and its bytes from some offset on.

use std::fs::File;
use std::io::{self, Read};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use plumbline_common::progress::ProgressLog;
use ureq::http::{Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig, TlsProvider};
use ureq::{Agent, Body, RequestBuilder};

use super::environment::Environment;

const MAX_REDIRECTS: usize = 8;
/// Tries in a row that gain nothing, before a request is given up.
const MAX_TRIES: u32 = 4;
/// The Hub counts requests over five minutes.
const MAX_LIMITED_WAIT: Duration = Duration::from_secs(330);
const FIRST_PAUSE: Duration = Duration::from_millis(200);
/// The client can bound a whole body but not a silence. So a download is cut off after at least
/// this long and resumed, which costs a healthy one little and ends a stalled one.
const MIN_STRETCH: Duration = Duration::from_secs(60);
const MIN_BYTES_FOR_PROGRESS: u64 = 1 << 20;
const PROGRESS: &str = "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}";

pub struct Client {
    agent: Agent,
    environment: Environment,
}

/// What the Hub knows of a file.
pub struct Metadata {
    pub commit: Option<String>,
    pub etag: Option<String>,
    pub size: Option<u64>,
}

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// The Hub names the commit if the repository exists and only the file doesn't.
    #[error("not found")]
    NotFound { commit: Option<String> },
    #[error("access denied (HTTP {0}); a private or gated model needs HF_TOKEN")]
    Denied(u16),
    #[error("{0}")]
    Unreachable(String),
    /// With the time to wait, if the Hub names one.
    #[error("too many requests (HTTP 429)")]
    Limited(Option<Duration>),
    #[error("cannot write to the cache: {0}")]
    Disk(#[from] io::Error),
}

impl From<ureq::Error> for Failure {
    fn from(error: ureq::Error) -> Self {
        Self::Unreachable(error.to_string())
    }
}

impl Client {
    #[allow(
        deprecated,
        reason = "ring, the one provider built in, has no post-quantum key exchange"
    )]
    pub fn new(environment: Environment) -> Self {
        let tls = TlsConfig::builder()
            .provider(TlsProvider::Rustls)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()))
            .root_certs(RootCerts::PlatformVerifier)
            .build();
        let config = Agent::config_builder()
            .tls_config(tls)
            .http_status_as_error(false)
            .user_agent(concat!("plumbline/", env!("CARGO_PKG_VERSION")))
            .accept_encoding("identity")
            .max_redirects(0)
            .build();
        Self { agent: config.new_agent(), environment }
    }

    pub fn endpoint(&self) -> &str {
        &self.environment.endpoint
    }

    /// Asks once, without retries.
    pub fn metadata(&self, url: &str) -> Result<Metadata, Failure> {
        let timeout = Some(self.environment.metadata_timeout);
        // A large file's redirect already describes it, and its storage would name it differently.
        let describes = |response: &Response<Body>| header(response, "x-linked-etag").is_some();
        let (response, commit) = self.follow(url, describes, |url| {
            self.agent.head(url).config().timeout_global(timeout).build()
        })?;
        let etag = header(&response, "x-linked-etag").or_else(|| header(&response, "etag"));
        let length = header(&response, "content-length").filter(|_| response.status().is_success());
        Ok(Metadata {
            commit,
            etag: etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"').to_owned()),
            size: header(&response, "x-linked-size").or(length).and_then(|size| size.parse().ok()),
        })
    }

    /// Appends to `partial` what it lacks of the file, resuming as long as that makes progress.
    pub fn download(
        &self,
        url: &str,
        name: &str,
        size: Option<u64>,
        partial: &mut File,
    ) -> Result<(), Failure> {
        // The log stands in where there is no terminal for the bar.
        let (bar, log) =
            (self.progress_bar(name, size), ProgressLog::new(format!("downloading {name}")));
        let mut stretch = Some(self.environment.download_timeout.max(MIN_STRETCH));
        let mut furthest = partial.metadata()?.len();
        let outcome = loop {
            let gained =
                retry(|| match self.fetch_rest(url, size, partial, (&bar, &log), &mut stretch) {
                    Err(Failure::Unreachable(_)) if partial.metadata()?.len() > furthest => {
                        Ok(true)
                    }
                    outcome => outcome.map(|()| false),
                });
            match gained {
                Ok(true) => furthest = partial.metadata()?.len(),
                done => break done.map(drop),
            }
        };
        bar.finish_and_clear();
        outcome
    }

    fn fetch_rest(
        &self,
        url: &str,
        size: Option<u64>,
        partial: &mut File,
        (bar, log): (&ProgressBar, &ProgressLog),
        stretch: &mut Option<Duration>,
    ) -> Result<(), Failure> {
        let mut have = partial.metadata()?.len();
        if Some(have) == size {
            return Ok(());
        }
        if size.is_none_or(|size| have > size) {
            have = 0;
        }
        let (connect, whole) = (Some(self.environment.download_timeout), *stretch);
        let request = |url: &str| {
            let config = self.agent.get(url).config();
            let request = config.timeout_connect(connect).timeout_global(whole).build();
            if have > 0 { request.header("range", format!("bytes={have}-")) } else { request }
        };
        let (response, _) = self.follow(url, |_| false, request)?;
        let range = header(&response, "content-range").unwrap_or_default();
        if response.status() != StatusCode::PARTIAL_CONTENT {
            if have > 0 {
                // This server can't resume, so it needs the time to send everything at once.
                *stretch = stretch.and_then(|stretch| stretch.checked_mul(8));
            }
            have = 0;
        } else if !range.starts_with(&format!("bytes {have}-")) {
            return Err(Failure::Unreachable(format!("got range {range:?}, not byte {have} on")));
        }
        partial.set_len(have)?;
        bar.set_position(have);
        bar.reset_eta();
        let limit = size.map_or(u64::MAX, |size| (size - have).saturating_add(1));
        let body = bar.wrap_read(response.into_body().into_reader().take(limit));
        copy(body, partial, || {
            if let Some(size) = size.filter(|_| bar.is_hidden()) {
                log.report(bar.position() as f32 / size as f32);
            }
        })?;
        let got = partial.metadata()?.len();
        match size.filter(|&size| size != got) {
            None => Ok(()),
            Some(size) => {
                partial.set_len(if got > size { 0 } else { got })?;
                Err(Failure::Unreachable(format!("got {got} bytes of a file of {size}")))
            }
        }
    }

    /// Follows redirects by hand: the token goes to the Hub alone, never to its storage hosts.
    /// Also returns the first commit that any answer named.
    fn follow(
        &self,
        url: &str,
        is_enough: impl Fn(&Response<Body>) -> bool,
        request: impl Fn(&str) -> RequestBuilder<ureq::typestate::WithoutBody>,
    ) -> Result<(Response<Body>, Option<String>), Failure> {
        let (mut url, mut commit) = (url.to_owned(), None);
        for _ in 0..=MAX_REDIRECTS {
            let mut request =
                request(&url).config().proxy(self.environment.proxy_for(&url)?).build();
            if let Some(token) = &self.environment.token
                && origin(&url) == origin(self.endpoint())
            {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            let response = request.call()?;
            commit = commit.or_else(|| header(&response, "x-repo-commit").map(str::to_owned));
            url = match (response.status().as_u16(), header(&response, "location")) {
                (200..=299, _) => return Ok((response, commit)),
                (300..=399, _) if is_enough(&response) => return Ok((response, commit)),
                (300..=399, Some(to)) if to.starts_with('/') => format!("{}{to}", origin(&url)),
                (300..=399, Some(to)) => to.to_owned(),
                (429, _) => return Err(Failure::Limited(time_to_wait(&response))),
                (404, _) => return Err(Failure::NotFound { commit }),
                (status @ (401 | 403), _) => return Err(Failure::Denied(status)),
                _ => return Err(Failure::Unreachable(format!("HTTP {}", response.status()))),
            };
        }
        Err(Failure::Unreachable(format!("more than {MAX_REDIRECTS} redirects")))
    }

    /// The bar draws on stderr, and only if that is a terminal. A log line stands in elsewhere.
    fn progress_bar(&self, name: &str, size: Option<u64>) -> ProgressBar {
        let Some(size) = size.filter(|&size| size >= MIN_BYTES_FOR_PROGRESS) else {
            return ProgressBar::hidden();
        };
        let bar =
            if self.environment.progress { ProgressBar::new(size) } else { ProgressBar::hidden() };
        if bar.is_hidden() {
            tracing::info!("downloading {name} ({})", indicatif::HumanBytes(size));
        }
        if let Ok(style) = ProgressStyle::with_template(PROGRESS) {
            bar.set_style(style);
        }
        bar.with_message(name.to_owned())
    }
}

/// Tries again, with growing pauses, while the Hub is unreachable or limits us.
pub fn retry<T>(mut attempt: impl FnMut() -> Result<T, Failure>) -> Result<T, Failure> {
    let (mut tries, mut waited) = (1, Duration::ZERO);
    loop {
        let outcome = attempt();
        let pause = match outcome {
            Err(Failure::Unreachable(_)) if tries < MAX_TRIES => {
                tries += 1;
                FIRST_PAUSE * 2u32.pow(tries - 2)
            }
            Err(Failure::Limited(asked)) => {
                let pause = asked.unwrap_or(waited / 2).max(Duration::from_secs(1));
                waited = waited.saturating_add(pause);
                if waited > MAX_LIMITED_WAIT {
                    return outcome;
                }
                tracing::info!("the Hub limits requests: waiting {} s", pause.as_secs());
                pause
            }
            _ => return outcome,
        };
        thread::sleep(pause);
    }
}

/// From `Retry-After`, or from the `t=` of the Hub's own `RateLimit`.
fn time_to_wait(response: &Response<Body>) -> Option<Duration> {
    let reset =
        || header(response, "ratelimit")?.split(';').find_map(|it| it.trim().strip_prefix("t="));
    header(response, "retry-after").or_else(reset)?.trim().parse().ok().map(Duration::from_secs)
}

/// Unlike `io::copy`, tells a failing network, which is retried, from a failing disk.
fn copy(
    mut from: impl Read,
    to: &mut impl io::Write,
    on_progress: impl Fn(),
) -> Result<(), Failure> {
    let mut buffer = vec![0; 1 << 18];
    loop {
        match from.read(&mut buffer).map_err(|error| Failure::Unreachable(error.to_string()))? {
            0 => return Ok(()),
            count => to.write_all(&buffer[..count])?,
        }
        on_progress();
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn origin(url: &str) -> &str {
    url.match_indices('/').nth(2).map_or(url, |(end, _)| &url[..end])
}
