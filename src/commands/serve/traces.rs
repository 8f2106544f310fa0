//! Exports spans over OTLP, if the standard `OTEL_` variables ask for that.
//!
//! The SDK reads most of them itself, and sends batches from a thread of its own. A collector that is
//! slow or away costs spans, and never delays a request.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use opentelemetry::global;
use opentelemetry_http::{Bytes, HttpClient, HttpError, Request, Response};
use opentelemetry_otlp::tonic_types::transport::ClientTlsConfig;
use opentelemetry_otlp::{SpanExporter, WithHttpConfig, WithTonicConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::SdkTracerProvider;
use ureq::tls::{RootCerts, TlsConfig};

const DEFAULT_TIMEOUT_MS: u64 = 10_000;
/// For the last spans, at a shutdown.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

/// Sends what is left when it is dropped, for which the runtime must still be there.
pub struct Exporter(SdkTracerProvider);

impl Exporter {
    /// `None` unless the variables ask for traces. It must be called within the runtime.
    pub fn start() -> Result<Option<Self>> {
        let endpoint = setting("ENDPOINT");
        let is_wanted = match variable("OTEL_TRACES_EXPORTER") {
            Some(exporters) => exporters.split(',').any(|it| it.trim() == "otlp"),
            None => endpoint.is_some(),
        };
        if !is_wanted || variable("OTEL_SDK_DISABLED").is_some_and(|it| it == "true") {
            return Ok(None);
        }
        let builder = SpanExporter::builder();
        let exporter = match setting("PROTOCOL").as_deref() {
            None | Some("http/protobuf") => {
                builder.with_http().with_http_client(Http::new()).build()
            }
            Some("grpc") if endpoint.is_some_and(|url| url.starts_with("https:")) => builder
                .with_tonic()
                .with_tls_config(ClientTlsConfig::new().with_enabled_roots())
                .build(),
            Some("grpc") => builder.with_tonic().build(),
            Some(other) => {
                bail!("OTEL_EXPORTER_OTLP_PROTOCOL must be http/protobuf or grpc, not {other:?}")
            }
        };
        let is_named = variable("OTEL_SERVICE_NAME").is_some()
            || variable("OTEL_RESOURCE_ATTRIBUTES").is_some_and(|it| it.contains("service.name="));
        let resource = Resource::builder();
        let resource = if is_named { resource } else { resource.with_service_name("plumbline") };
        let provider = SdkTracerProvider::builder()
            .with_batch_exporter(exporter.context("cannot export traces")?)
            .with_resource(resource.build())
            .build();
        global::set_tracer_provider(provider.clone());
        global::set_text_map_propagator(TraceContextPropagator::new());
        plumbline_proxy::Span::export_to(global::tracer("plumbline"));
        tracing::info!("exporting traces over OTLP");
        Ok(Some(Self(provider)))
    }
}

impl Drop for Exporter {
    fn drop(&mut self) {
        let _ = self.0.shutdown_with_timeout(FLUSH_TIMEOUT);
    }
}

/// An empty one counts as unset, and case doesn't count.
fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|it| it.trim().to_ascii_lowercase()).filter(|it| !it.is_empty())
}

fn setting(name: &str) -> Option<String> {
    variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{name}"))
        .or(variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
}

/// It blocks, which is what the SDK's thread wants.
#[derive(Debug)]
struct Http(ureq::Agent);

impl Http {
    #[allow(
        deprecated,
        reason = "ring, the one provider built in, has no post-quantum key exchange"
    )]
    fn new() -> Self {
        let timeout =
            setting("TIMEOUT").and_then(|it| it.parse().ok()).unwrap_or(DEFAULT_TIMEOUT_MS);
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()))
            .root_certs(RootCerts::PlatformVerifier);
        let config = ureq::Agent::config_builder()
            .timeout_global(Some(Duration::from_millis(timeout)))
            .http_status_as_error(false)
            .proxy(None)
            .tls_config(tls.build());
        Self(config.build().into())
    }
}

#[async_trait::async_trait]
impl HttpClient for Http {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let (head, mut body) = self.0.run(request.map(Vec::from))?.into_parts();
        Ok(Response::from_parts(head, body.read_to_vec()?.into()))
    }
}
