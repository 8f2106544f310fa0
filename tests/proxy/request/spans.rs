//! Spans over OTLP, read by the decoder that is generated from the protocol's own definition.

use std::sync::{Arc, Mutex};

use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::common::v1::any_value::Value as Attribute;
use opentelemetry_proto::tonic::trace::v1::Span;
use plumbline_test_support::*;
use prost::Message;
use serde_json::json;

const PARENT: &str = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01";

/// Rescues one loop, and stops the proxy. Gives what the collector got, and the first backend's `traceparent`.
fn exported(variables: &[(&str, &str)], parent: &str) -> (Vec<Vec<u8>>, String) {
    let (collector, bodies) = (Port::reserve(), Arc::new(Mutex::new(Vec::new())));
    let own = Arc::clone(&bodies);
    collector.open(move |request, out| {
        assert_eq!((&*request.path, &*request.headers["x-team"]), ("/v1/traces", "ml"));
        own.lock().unwrap().push(request.body.clone());
        out.reply(200, "application/x-protobuf", b"")
    });
    let (a, b, url) = (scripted_backend(looping()), healthy_backend(), collector.url());
    let variables = &[
        &[("OTEL_EXPORTER_OTLP_ENDPOINT", &*url), ("OTEL_EXPORTER_OTLP_HEADERS", "x-team=ml")],
        variables,
    ]
    .concat();
    let config = config_for(&[&a, &b], &format!("{NO_ADMISSION}shutdown.delay = '0s'"));
    let mut proxy = Proxy::launch(&config, Launch { variables, ..Launch::default() }).once_probed();
    let request = streamed(json!({"stream_options": {"include_usage": true}}));
    assert_eq!(proxy.chat_with(&[("traceparent", parent)], request).stream().content(), STORY);
    proxy.stop();
    (bodies.lock().unwrap().clone(), a.last_call().request.headers["traceparent"].clone())
}

fn attribute(span: &Span, key: &str) -> String {
    let found = Vec::from_iter(span.attributes.iter().filter(|it| it.key == key));
    match &found[..] {
        [only] => match only.value.clone().unwrap().value.unwrap() {
            Attribute::StringValue(text) => text,
            Attribute::IntValue(number) => number.to_string(),
            other => format!("{other:?}"),
        },
        _ => panic!("{key} in {span:?}"),
    }
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

#[test]
fn a_rescue_has_a_span_for_its_request_each_attempt_and_its_hold_and_no_text() {
    let (bodies, passed_on) = exported(&[], PARENT);
    let exports = bodies.iter().map(|body| ExportTraceServiceRequest::decode(&body[..]).unwrap());
    let mut spans: Vec<Span> = exports
        .flat_map(|it| it.resource_spans)
        .flat_map(|it| it.scope_spans)
        .flat_map(|it| it.spans)
        .collect();
    spans.sort_by_key(|span| span.start_time_unix_nano);
    let named = |name: &str| Vec::from_iter(spans.iter().filter(|span| span.name == name));
    let ([request], [first, second]) =
        (&named("POST /v1/chat/completions")[..], &named("chat teller")[..])
    else {
        panic!("{spans:#?}")
    };
    assert!(!named("hold").is_empty());

    assert_eq!(
        format!("00-{}-{}-01", hex(&request.trace_id), hex(&request.parent_span_id)),
        PARENT
    );
    assert_eq!(format!("00-{}-{}-01", hex(&first.trace_id), hex(&first.span_id)), passed_on);
    assert!(spans[1..].iter().all(|it| it.parent_span_id == request.span_id));
    assert_eq!(
        ["gen_ai.request.model", "plumbline.outcome", "http.response.status_code"]
            .map(|key| attribute(request, key)),
        [MODEL, "rescued", "200"]
    );
    assert_eq!([first, second].map(|span| attribute(span, "plumbline.backend")), ["a", "b"]);
    assert_eq!(
        ["gen_ai.operation.name", "gen_ai.provider.name"].map(|key| attribute(second, key)),
        ["chat", "vllm"]
    );
    assert!(attribute(second, "gen_ai.usage.output_tokens").parse::<u32>().unwrap() > 10);
    assert!(attribute(second, "gen_ai.response.finish_reasons").contains("stop"));
    assert!(bodies.iter().all(|body| !String::from_utf8_lossy(body).contains("keeper")));
}

/// Takes one gRPC call, and gives its path and its message.
async fn take_call(listener: tokio::net::TcpListener) -> (String, Vec<u8>) {
    let mut connection = h2::server::handshake(listener.accept().await.unwrap().0).await.unwrap();
    let (request, mut response) = connection.accept().await.unwrap().unwrap();
    tokio::spawn(async move { while connection.accept().await.is_some() {} });
    let (path, mut body, mut frame) =
        (request.uri().path().to_owned(), request.into_body(), vec![]);
    while let Some(data) = body.data().await {
        frame.extend(data.unwrap());
    }
    let done = http::Response::builder().header("grpc-status", "0").body(()).unwrap();
    response.send_response(done, true).unwrap();
    // A flag and a length stand before the message.
    (path, frame.split_off(5))
}

#[test]
fn spans_go_over_grpc_if_that_is_asked_for() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let call = runtime.spawn(take_call(listener));
    exported(
        &[("OTEL_EXPORTER_OTLP_ENDPOINT", &url), ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")],
        PARENT,
    );
    let waiting = async { tokio::time::timeout(std::time::Duration::from_secs(20), call).await };
    let (path, message) = runtime.block_on(waiting).unwrap().unwrap();
    assert_eq!(path, "/opentelemetry.proto.collector.trace.v1.TraceService/Export");
    let export = ExportTraceServiceRequest::decode(&message[..]).unwrap();
    let spans = &export.resource_spans[0].scope_spans[0].spans;
    assert!(spans.iter().any(|span| span.name == "chat teller"), "{spans:#?}");
}

#[test]
fn the_standard_switches_turn_it_off() {
    for off in [
        ("OTEL_SDK_DISABLED", "true"),
        ("OTEL_TRACES_EXPORTER", "none"),
        ("OTEL_EXPORTER_OTLP_ENDPOINT", ""),
    ] {
        assert_eq!(exported(&[off], PARENT), (Vec::new(), PARENT.to_owned()));
    }
    assert!(exported(&[], &PARENT.replace("-01", "-00")).0.is_empty());
}

#[test]
fn the_request_id_reaches_the_client_and_a_backend_that_makes_no_answer_id_of_it() {
    for (dialect, is_passed_on) in [(Vllm, false), (Llamacpp, true)] {
        let server = MockBackend::new(dialect).start();
        let proxy = Proxy::in_front_of(&[&server], "");
        for given in [&[][..], &[("x-request-id", "r-1")]] {
            let reply = proxy.chat_with(given, whole(json!({})));
            let id = reply.header("x-plumbline-request-id").unwrap();
            assert_eq!((reply.header("x-request-id"), id == "r-1"), (Some(id), !given.is_empty()));
            let seen = server.last_call().request.headers.remove("x-request-id");
            assert_eq!(seen.as_deref(), (is_passed_on || !given.is_empty()).then_some(id));
        }
    }
}
