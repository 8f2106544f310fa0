//! Finds out which routes a backend has, and whether it keeps tenants' caches apart.

use std::time::Duration;

use plumbline_config::Dialect;
use plumbline_protocol::chat;

use super::prober::Prober;
use crate::backend::Credentials;
use crate::profile::Profile;

const TIMEOUT: Duration = Duration::from_secs(5);

pub(super) async fn probe(prober: &Prober<'_>, profile: &mut Profile) {
    profile.missing_routes = missing(prober).await.unwrap_or(profile.missing_routes.clone());
    if matches!(prober.backend.dialect(), Dialect::Vllm | Dialect::Trtllm | Dialect::Sglang) {
        profile.drops_salt = drops_salt(prober).await.unwrap_or(profile.drops_salt);
    }
}

/// A `GET` starts no work, and gets 405 from a route that exists. `None` if not even chat's says so.
async fn missing(prober: &Prober<'_>) -> Option<Vec<&'static str>> {
    let status = async |path| {
        Some(prober.backend.call(Credentials::Probe, path, None, TIMEOUT).await.ok()?.status)
    };
    if status(chat::PATH).await? != 405 {
        return None;
    }
    let mut missing = Vec::new();
    for path in ["/v1/completions", "/v1/responses", "/v1/messages"] {
        missing.extend((status(path).await? == 404).then_some(path));
    }
    Some(missing)
}

/// A prompt of several blocks that comes again under another salt must not be found in the cache.
async fn drops_salt(prober: &Prober<'_>) -> Option<bool> {
    let mut request = prober.asking(&"Say nothing of this. ".repeat(30));
    let mut cached = async || {
        request.set("cache_salt", format!("{:016x}", fastrand::u64(..)));
        let response = prober.complete(&request).await?;
        response["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64()
    };
    cached().await?;
    Some(cached().await? > 0)
}
