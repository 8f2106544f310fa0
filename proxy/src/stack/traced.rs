//! A request's own span, from its head to the end of its response.

use http::Request;
use http_body_util::BodyExt;
use plumbline_net::body::{self, ApiError, Body, Response};
use plumbline_request::span::Span;

/// Only a guarded route is named: any other path is the client's text.
pub fn begin<B>(request: &Request<B>, is_guarded: bool) -> Span {
    let (method, path) = (request.method().as_str(), request.uri().path());
    if matches!(path, "/health" | "/metrics") {
        return Span::default();
    }
    let is_known =
        matches!(method, "GET" | "POST" | "PUT" | "PATCH" | "DELETE" | "HEAD" | "OPTIONS");
    let method = if is_known { method } else { "_OTHER" };
    let name = || if is_guarded { format!("{method} {path}") } else { method.to_owned() };
    let span = Span::of_request(name, request.headers());
    span.set_name("http.request.method", method);
    if is_guarded {
        span.set_name("http.route", path);
    }
    span
}

pub fn finish(span: Span, response: Response) -> Response {
    if !span.is_on() {
        return response;
    }
    span.set_status(response.status());
    if response.status().is_server_error() {
        span.fail(
            response.extensions().get::<ApiError>().map_or("backend_error", |error| error.code),
        );
    }
    response.map(|body| match body {
        Body::Whole(_) => body,
        Body::Streamed(stream) => body::boxed(stream.inspect_frame(move |_| _ = span.is_on())),
    })
}
