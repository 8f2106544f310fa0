//! A backend's body piece by piece, with the operator's timeouts.

use std::time::Duration;

use bytes::Bytes;
use http_body::Body;
use http_body_util::BodyExt;

use crate::backend::Received;
use crate::failover::Cause;

pub struct Feed {
    body: Received,
    /// How long it may be silent now.
    timeout: Option<Duration>,
    stall_timeout: Option<Duration>,
    pub end: Option<Result<(), Cause>>,
}

impl Feed {
    pub fn new(body: Received, timeout: Option<Duration>, stall_timeout: Option<Duration>) -> Self {
        Self { body, timeout, stall_timeout, end: None }
    }

    /// The next piece. The last may be empty.
    pub async fn next(&mut self) -> Bytes {
        let frame = match std::mem::replace(&mut self.timeout, self.stall_timeout) {
            Some(timeout) => tokio::time::timeout(timeout, self.body.frame()).await,
            None => Ok(self.body.frame().await),
        };
        self.end = match &frame {
            Ok(Some(Ok(_))) => self.body.is_end_stream().then_some(Ok(())),
            Ok(Some(Err(_))) => Some(Err(Cause::Cut)),
            Ok(None) => Some(Ok(())),
            Err(_) => Some(Err(Cause::Stall)),
        };
        let data = frame.ok().flatten().and_then(|frame| frame.ok()?.into_data().ok());
        data.unwrap_or_default()
    }
}
