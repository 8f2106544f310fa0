//! One table of what can happen on the wire, run against every API in every mode, beside a healthy
//! fallback and with none.
//!
//! A fault is rescued, ends in an error, or is only observed, and is counted alike in all three.

mod backends;
mod case;

use plumbline_test_support::Fault::*;
use plumbline_test_support::Framing;

use Wire::{Fails, Framed, Refused};
use case::run;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Wire {
    Refused,
    /// After so many pieces of text or audio, in a stream.
    Fails(usize, plumbline_test_support::Fault),
    Framed(Framing),
}

#[derive(Clone, Copy)]
struct Row {
    wire: Wire,
    /// What it is counted as, if it is a fault.
    cause: Option<&'static str>,
    /// It can't happen to a response that isn't streamed.
    needs_stream: bool,
}

const fn any_response(wire: Wire, cause: &'static str) -> Row {
    Row { wire, cause: Some(cause), needs_stream: false }
}

const fn stream(wire: Wire, cause: &'static str) -> Row {
    Row { wire, cause: Some(cause), needs_stream: true }
}

const fn healthy(framing: Framing) -> Row {
    Row { wire: Framed(framing), cause: None, needs_stream: true }
}

#[test]
fn a_failure_before_the_body() {
    run(&[
        any_response(Refused, "down"),
        any_response(Fails(0, Status(500)), "error"),
        any_response(Fails(0, HangUp), "cut"),
    ]);
}

#[test]
fn a_broken_connection_is_a_cut() {
    run(&[stream(Fails(5, Cut), "cut"), any_response(Fails(5, CutInsideEvent), "cut")]);
}

#[test]
fn a_body_that_ends_before_its_answer_is_a_cut() {
    run(&[
        any_response(Fails(5, EndEarly), "cut"),
        stream(Fails(5, DoneEarly), "cut"),
        any_response(Fails(5, CloseInsideBody), "cut"),
        any_response(Fails(0, Empty), "cut"),
    ]);
}

#[test]
fn an_error_event_is_an_error_and_after_text_never_the_clients() {
    run(&[
        stream(Fails(0, Error), "error"),
        stream(Fails(5, Error), "error"),
        stream(Fails(5, ErrorCoded(400)), "error"),
    ]);
}

#[test]
fn an_answer_that_its_server_aborted_is_an_error() {
    run(&[any_response(Fails(5, Finish("abort")), "error")]);
}

#[test]
fn unusual_framing_is_no_fault() {
    run(&[
        healthy(Framing::Plain),
        healthy(Framing::Pings),
        healthy(Framing::LastEventOpen),
        healthy(Framing::Crlf),
    ]);
}
