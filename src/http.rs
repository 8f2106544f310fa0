//! A blocking HTTP client for commands that talk to Plumbline's own listeners.

use std::time::Duration;

use anyhow::Result;
use serde_json::Value;
use ureq::http::Response;
use ureq::{Agent, Body};

/// Goes straight to the address given: `HTTP_PROXY` is for the internet, not for a sidecar.
pub fn agent(timeout: Duration) -> Agent {
    Agent::config_builder().timeout_global(Some(timeout)).proxy(None).build().into()
}

pub fn json(mut response: Response<Body>) -> Result<Value> {
    Ok(serde_json::from_slice(&response.body_mut().read_to_vec()?)?)
}
