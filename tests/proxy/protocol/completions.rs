//! Plain completions: several prompts, ids, `echo`, `suffix` and logprobs.

use plumbline_test_support::*;
use serde_json::{Value, json};

fn prompt(preamble: &str) -> String {
    format!("{preamble}{QUESTION}{ANSWER_LABEL}")
}

fn streamed(changes: Value) -> Value {
    merged(changes, json!({"stream": true, "stream_options": {"include_usage": true}}))
}

fn last_stream(backend: &RunningBackend) -> Value {
    backend.requests_to(COMPLETIONS).into_iter().rfind(|body| body["stream"] == true).unwrap()
}

#[test]
fn a_cut_changes_nothing_that_the_client_sees() {
    let model = Model::chatml();
    let (a, b) = (healthy_backend(), healthy_backend());
    let ids = model.encode(&prompt(""));
    for settings in [model.config(), String::new()] {
        let proxy = Proxy::in_front_of(&[&a, &b], &settings);
        for changes in [
            json!({"logprobs": 1}),
            json!({"prompt": ids}),
            json!({"prompt": [ids, model.encode(&prompt("Please. "))]}),
            json!({"prompt": [prompt(""), prompt("Please. ")], "n": 2, "echo": true, "logprobs": 0}),
            json!({"suffix": "The end.", "max_tokens": 12, "stop": ["Ships"]}),
        ] {
            a.cut_after_events(None);
            let whole = proxy.ask(COMPLETIONS, streamed(changes.clone()));
            for count in [0, 1, 3, 7] {
                a.cut_after_events(Some(count));
                let answer = proxy.ask(COMPLETIONS, streamed(changes.clone()));
                assert_eq!(
                    (&answer.blocks, answer.usage),
                    (&whole.blocks, whole.usage),
                    "{changes} {count}"
                );
                assert_eq!(answer.rescued.as_deref(), Some("cut"));
                assert_eq!(last_stream(&b)["suffix"], changes["suffix"]);
            }
        }
    }
}

#[test]
fn the_servers_own_limit_covers_the_whole_answer() {
    let (a, b) = (healthy_backend(), healthy_backend());
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    a.cut_after_events(Some(5));
    let body = streamed(json!({"model": MODEL, "prompt": prompt("")})).to_string();
    let answer = proxy.send("POST", COMPLETIONS, &[], &body).answer(COMPLETIONS);
    assert_eq!((answer.usage.1, &*answer.blocks[0].0), (16, "length"));
}

#[test]
fn only_the_prompt_that_loops_moves() {
    let picky = |call: &Call| {
        if call.prompt.contains("Again.") { looping() } else { Script::of(STORY) }
    };
    let (a, b) = (MockBackend::new(Vllm).script_by(picky).start(), healthy_backend());
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    let changes = json!({"prompt": [prompt(""), prompt("Again. ")], "seed": 5});
    for changes in [changes.clone(), streamed(changes)] {
        let answer = proxy.ask(COMPLETIONS, changes);
        assert_eq!(answer.blocks, vec![("stop".into(), STORY.into()); 2]);
    }
    let rescue = last_stream(&b);
    assert!(rescue["prompt"].as_str().unwrap().starts_with(&prompt("Again. ")), "{rescue}");
    assert_eq!(rescue["seed"], 5);
}

#[test]
fn an_echo_is_no_loop_and_survives_the_end_of_one() {
    let (model, a) = (Model::chatml(), healthy_backend());
    let text = prompt(&"All work and no play. ".repeat(200));
    let proxy = Proxy::in_front_of(&[&a], "guard.on_loop = 'stop'");
    for given in [json!(text), json!(model.encode(&text))] {
        let changes = json!({"prompt": given, "echo": true});
        for changes in [changes.clone(), streamed(changes)] {
            assert_eq!(proxy.ask(COMPLETIONS, changes).text_of("stop"), format!("{text}{STORY}"));
        }
    }
    assert_eq!(proxy.metric("loops_total", &[]), 0);

    // A prompt that repeats so would excuse the loop.
    let text = prompt("Voilà. ");
    a.set_script(looping());
    let upstream =
        Proxy::in_front_of(&[&a], "guard.on_loop = 'stop'\nguard.stream_upstream = true");
    let ended = |proxy: &Proxy, changes| proxy.ask(COMPLETIONS, changes).text_of("plumbline:loop");
    assert_eq!(
        ended(&proxy, json!({"prompt": text, "echo": true})),
        format!("{text}{BEFORE_LOOP}")
    );
    assert_eq!(ended(&upstream, json!({})), BEFORE_LOOP);
    assert!(ended(&proxy, streamed(json!({"prompt": text, "echo": true}))).starts_with(&text));
}
