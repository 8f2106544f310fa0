//! Tool calls that a rescue writes as the blocks of a message or the items of a response.

use plumbline_test_support::*;
use serde_json::{Value, json};

use super::chunks::{CANNED, Pair, finished};

const LIMA: &str = r#"{"city": "Lima }"}"#;
const OSLO: &str = r#"{"city": "Oslo"}"#;

fn start(index: usize, name: &str, arguments: &str) -> Value {
    let function = json!({"name": name, "arguments": arguments});
    let call = json!({"index": index, "id": format!("call_{index}"), "type": "function", "function": function});
    json!({"tool_calls": [call]})
}

fn more(index: usize, arguments: &str) -> Value {
    json!({"tool_calls": [{"index": index, "function": {"arguments": arguments}}]})
}

fn text(text: &str) -> Value {
    json!({"content": text})
}

fn events(events: &[Value]) -> Canned {
    let event =
        |json: &Value| format!("event: {}\ndata: {json}\n\n", json["type"].as_str().unwrap());
    Canned::stream(EVENT_STREAM, events.iter().map(event))
}

/// The start of an answer on `route`, up to these `arguments` of a call to `weather`.
fn opening(route: &str, arguments: Option<&str>) -> Vec<Value> {
    let message = json!({"id": "msg_1", "type": "message", "role": "assistant", "content": [],
        "usage": {"input_tokens": 5, "output_tokens": 0}});
    let block = json!({"type": "tool_use", "id": "call_0", "name": "weather", "input": {}});
    let item = json!({"type": "function_call", "id": "fc_1", "call_id": "call_0",
        "name": "weather", "arguments": ""});
    let mut events = match route {
        MESSAGES => vec![
            json!({"type": "message_start", "message": message}),
            json!({"type": "content_block_start", "index": 0, "content_block": block}),
            json!({"type": "content_block_delta", "index": 0,
                "delta": {"type": "input_json_delta", "partial_json": arguments}}),
        ],
        _ => vec![
            json!({"type": "response.created", "sequence_number": 0,
                "response": {"id": "resp_1", "object": "response", "output": []}}),
            json!({"type": "response.output_item.added", "sequence_number": 1, "output_index": 0,
                "item": item}),
            json!({"type": "response.function_call_arguments.delta", "sequence_number": 2,
                "output_index": 0, "item_id": "fc_1", "delta": arguments}),
        ],
    };
    events.truncate(if arguments.is_some() { 3 } else { 1 });
    events
}

fn rescue(pair: &Pair, route: &str, first: &[Value], second: &[Value]) -> Answer {
    let fields = json!({"stream": true, "tools": tools(route)});
    pair.post(route, fields, events(first), finished(second, "tool_calls")).answer(route)
}

#[test]
fn no_order_of_pieces_loses_an_argument() {
    let (begun, rest) = (start(0, "weather", &LIMA[..13]), more(0, &LIMA[13..]));
    let interleaved = vec![
        start(0, "weather", &LIMA[..4]),
        start(1, "time", &OSLO[..9]),
        more(0, &LIMA[4..16]),
        more(1, &OSLO[9..]),
        more(0, &LIMA[16..]),
    ];
    let name_in_pieces = json!({"tool_calls": [{"index": 1, "function": {"name": "me"}}]});
    let cases = [
        (interleaved, ("time", OSLO)),
        (vec![begun.clone(), merged(rest.clone(), text("Done."))], ("content", "Done.")),
        (vec![begun.clone(), text("One"), text(" more"), rest.clone()], ("content", "One more")),
        (vec![begun.clone(), start(1, "time", ""), rest.clone()], ("time", "")),
        (vec![begun, rest, start(1, "ti", ""), name_in_pieces, more(1, OSLO)], ("time", OSLO)),
    ];
    let pair = Pair::new("");
    for route in BLOCK_APIS {
        for (deltas, second_block) in &cases {
            for had in [None, Some(&LIMA[..2]), Some(&LIMA[..13]), Some(LIMA)] {
                let answer = rescue(&pair, route, &opening(route, had), deltas);
                let blocks = Vec::from_iter(answer.blocks.iter().map(|(a, b)| (&**a, &**b)));
                assert_eq!(blocks, [("weather", LIMA), *second_block], "{route} after {had:?}");
                assert!(answer.ran_to_its_end() && answer.error.is_none());
            }
        }
    }
}

#[test]
fn what_no_block_can_take_ends_in_an_error() {
    let reopened = [start(0, "weather", LIMA), text("And"), more(0, OSLO)];
    let refusal = [text("Well"), json!({"refusal": "I can't."})];
    let pair = Pair::new(CALLS_FLOW);
    for route in BLOCK_APIS {
        for deltas in [&reopened[..], &refusal] {
            let answer = rescue(&pair, route, &opening(route, None), deltas);
            assert!(answer.error.is_some() && answer.finish.is_empty(), "{answer:?}");
        }
    }
    let mut closed_early = opening(MESSAGES, Some(&LIMA[..13]));
    closed_early.push(json!({"type": "content_block_stop", "index": 0}));
    assert!(rescue(&pair, MESSAGES, &closed_early, &[start(0, "weather", LIMA)]).error.is_some());
    pair.proxy.expect_metric("answers_total", &["outcome=failed"], 5);
}

#[test]
fn a_whole_message_never_has_an_empty_input_in_place_of_broken_arguments() {
    let script = Script::of("Noting it.<tool_call>log={\"keeper\": \"climbed</tool_call>");
    let (a, b) = (healthy_backend(), MockBackend::new(Llamacpp).script(script).start());
    a.set_script(Script::fails(Fault::Status(500)));
    let fields = json!({"tools": tools(MESSAGES)});
    assert_eq!(Proxy::in_front_of(&[&a, &b], "").post(MESSAGES, fields.clone()).status, 502);

    let proxy = Proxy::in_front_of(&[&a], "guard.stream_upstream = true");
    let ask = |reason: &str| {
        let mut stream = opening(MESSAGES, Some(&LIMA[..13]));
        stream.extend([
            json!({"type": "content_block_stop", "index": 0}),
            json!({"type": "message_delta", "delta": {"stop_reason": reason}}),
            json!({"type": "message_stop"}),
        ]);
        a.set_canned(events(&stream));
        proxy.send("POST", MESSAGES, &CANNED, request(MESSAGES, fields.clone()).to_string())
    };
    let cut_short = ask("max_tokens").answer(MESSAGES);
    assert!(cut_short.was_cut_short() && cut_short.blocks.is_empty(), "{cut_short:?}");
    // The server is asked again as the client asked, and its own answer goes out.
    assert!(ask("tool_use").text().contains("partial_json"));
    assert_eq!(a.requests_to(MESSAGES).pop().unwrap()["stream"], Value::Null);
}
