//! The corpus's whole answers, played through the proxy by a backend that writes them.

use plumbline_test_support::*;
use serde_json::{Value, json};

fn rows(file: &str) -> Vec<Value> {
    let folder = std::env::var("PLUMBLINE_TEST_DATA").expect("set PLUMBLINE_TEST_DATA");
    let rows = std::fs::read_to_string(format!("{folder}/corpus/{file}")).unwrap();
    rows.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// A request that the mock backends follow their script for, with `prompt` last.
fn asking(prompt: &str, stream: bool) -> Value {
    let content = format!("{QUESTION}\n{prompt}");
    whole(json!({"messages": [{"role": "user", "content": content}], "stream": stream}))
}

/// Each is a prompt and an answer.
fn assert_unharmed(answers: impl Iterator<Item = (String, String)>) {
    let (a, b) = (healthy_backend(), healthy_backend());
    let proxies = [Proxy::in_front_of(&[&a], ""), Proxy::in_front_of(&[&a, &b], "")];
    for (prompt, text) in answers {
        [&a, &b].iter().for_each(|backend| backend.set_script(Script::of(&text)));
        for (proxy, stream) in proxies.iter().flat_map(|proxy| [(proxy, true), (proxy, false)]) {
            assert!(proxy.chat(asking(&prompt, stream)).body == a.last_call().sent, "{text:.200}");
        }
    }
}

#[test]
#[ignore = "needs the corpus in PLUMBLINE_TEST_DATA"]
fn healthy_answers_that_repeat_arrive_as_they_came() {
    let (a, b) = (healthy_backend(), healthy_backend());
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    for (row, stream) in
        rows("answers/healthy.jsonl").iter().flat_map(|it| [(it, true), (it, false)])
    {
        let answer = canned(&row["answer"], stream);
        [&a, &b].iter().for_each(|backend| backend.set_canned(answer.clone()));
        let request = merged(row["request"].clone(), json!({"model": MODEL, "stream": stream}));
        assert!(
            proxy.chat_with(&[("x-canned", "1")], request).body == answer.bytes(),
            "{}",
            row["id"]
        );
    }
    assert_eq!(proxy.metric("broken_answers_total", &[]), 0);

    let hard = ["loops/dev.jsonl", "loops/reported.jsonl"].into_iter().flat_map(rows);
    let hard = hard.filter(|row| row["label"] == "healthy" && row["channel"] == "content");
    let text = |row: &Value, field: &str| row[field].as_str().unwrap().to_owned();
    assert_unharmed(hard.map(|row| (text(&row, "prompt"), text(&row, "text"))));
}

#[test]
#[ignore = "needs the corpus in PLUMBLINE_TEST_DATA"]
fn loops_that_ran_into_their_limit_are_moved() {
    let a = healthy_backend();
    let b = MockBackend::new(Vllm).script_by(|call| Script::of(format!("{} {STORY}", call.prefix)));
    let b = b.start();
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    let loops = rows("answers/broken.jsonl").into_iter().filter(|row| {
        let answer = &row["answer"];
        row["kind"] == "loop"
            && answer["finish_reason"] == "length"
            && answer["content"].as_str().is_some_and(|text| !text.is_empty())
    });
    for row in loops {
        a.set_script(Script::of(row["answer"]["content"].as_str().unwrap()).running_out());
        for answer in [proxy.chat(asking("", true)).stream(), proxy.chat(asking("", false)).whole()]
        {
            assert!(answer.content().ends_with(STORY), "{}: {}", row["id"], answer.content());
            assert!(answer.content().len() < 800 && answer.rescued.is_some(), "{}", row["id"]);
        }
    }
}

/// A corpus answer as a server sends it.
fn canned(answer: &Value, stream: bool) -> Canned {
    let finish = &answer["finish_reason"];
    if !stream {
        let message = merged(json!({"role": "assistant"}), answer.clone());
        let choice = json!({"index": 0, "message": message, "finish_reason": finish});
        let mut body = json!({"object": "chat.completion", "choices": [choice]});
        body["choices"][0]["message"]
            .as_object_mut()
            .unwrap()
            .retain(|key, _| key != "finish_reason" && key != "chunks");
        return Canned::whole(JSON, body.to_string());
    }
    let pieces = |field: &str| -> Vec<Value> {
        let chars: Vec<char> = answer[field].as_str().unwrap_or_default().chars().collect();
        chars.chunks(4).map(|piece| json!({field: String::from_iter(piece)})).collect()
    };
    let exact = answer["chunks"]
        .as_array()
        .map(|it| it.iter().map(|text| json!({"content": text})).collect());
    let calls = answer["tool_calls"].as_array().into_iter().flatten().enumerate();
    let calls = calls.map(
        |(index, call)| json!({"tool_calls": [merged(call.clone(), json!({"index": index}))]}),
    );
    let deltas = [json!({"role": "assistant"})].into_iter().chain(pieces("reasoning"));
    let deltas = deltas.chain(exact.unwrap_or_else(|| pieces("content"))).chain(calls);
    let choices = deltas.map(|delta| json!({"index": 0, "delta": delta}));
    let events = choices.chain([json!({"index": 0, "delta": {}, "finish_reason": finish})]).map(|choice| {
        let chunk = json!({"id": "c", "model": MODEL, "object": "chat.completion.chunk", "choices": [choice]});
        format!("data: {chunk}\n\n")
    });
    Canned::stream(EVENT_STREAM, events.chain(["data: [DONE]\n\n".into()]))
}

#[test]
#[ignore = "needs the corpus in PLUMBLINE_TEST_DATA"]
fn every_broken_answer_is_replaced_or_counted_as_its_row_expects() {
    let (a, b) = (healthy_backend(), healthy_backend());
    for row in rows("answers/broken.jsonl") {
        let proxy = Proxy::in_front_of(&[&a, &b], "admission.enabled = false");
        let ask = |stream: bool| {
            a.set_canned(canned(&row["answer"], stream));
            let request = merged(row["request"].clone(), json!({"model": MODEL, "stream": stream}));
            proxy.chat_with(&[("x-canned", "1")], request)
        };
        if row["expect"] == "count" {
            for stream in [false, true] {
                assert!(
                    ask(stream).body == canned(&row["answer"], stream).bytes(),
                    "{}",
                    row["id"]
                );
            }
            proxy.expect_metric("broken_answers_total", &[], 2);
            continue;
        }
        let healthy = canned(&row["healthy_answer"], false);
        b.set_canned(healthy.clone());
        assert!(ask(false).body == healthy.bytes(), "{}", row["id"]);
        if row["kind"] != "loop" || row["id"] == "cumulative-chunks" {
            // This fallback can't go on from a prefix, so it says only whether it was asked in time.
            b.set_canned(canned(
                &json!({"content": " {\"name\": \"oak\", \"width\": 1}", "finish_reason": "stop"}),
                true,
            ));
            let before = b.requests_to(CHAT).len();
            ask(true).stream();
            assert!(b.requests_to(CHAT).len() > before, "{}", row["id"]);
        }
    }
}
