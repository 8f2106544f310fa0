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
    let answers = rows("answers/healthy.jsonl").into_iter().filter_map(|row| {
        let prompt = row["request"]["messages"].as_array()?.last()?["content"].as_str()?;
        Some((prompt.to_owned(), row["answer"]["content"].as_str()?.to_owned()))
    });
    let hard = ["loops/dev.jsonl", "loops/reported.jsonl"].into_iter().flat_map(rows);
    let hard = hard.filter(|row| row["label"] == "healthy" && row["channel"] == "content");
    let text = |row: &Value, field: &str| row[field].as_str().unwrap().to_owned();
    assert_unharmed(answers.chain(hard.map(|row| (text(&row, "prompt"), text(&row, "text")))));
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
