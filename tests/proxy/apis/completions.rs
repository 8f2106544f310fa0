//! Plain completions: several prompts, ids, `echo`, `suffix` and logprobs.

use serde_json::{Value, json};

use super::front::{ANSWER, Front};
use super::{COMPLETIONS, ask, proxy_for};
use crate::support::{BEFORE_LOOP, Model, QUESTION, STORY, Script, StandIn, Vllm, looping};

fn prompt(preamble: &str) -> String {
    format!("{preamble}{QUESTION}{ANSWER}")
}

fn streamed(mut changes: Value) -> Value {
    changes["stream"] = json!(true);
    changes["stream_options"] = json!({"include_usage": true});
    changes
}

#[test]
fn a_cut_changes_nothing_that_the_client_sees() {
    let model = Model::chatml();
    let (a, b) = (Front::of(StandIn::new(Vllm)), Front::of(StandIn::new(Vllm)));
    let ids = model.encode(&prompt(""));
    for settings in [model.config(), String::new()] {
        let proxy = proxy_for(&[a.url(), b.url()], 1, &settings);
        for changes in [
            json!({"logprobs": 1}),
            json!({"prompt": ids}),
            json!({"prompt": [ids, model.encode(&prompt("Please. "))]}),
            json!({"prompt": [prompt(""), prompt("Please. ")], "n": 2, "echo": true, "logprobs": 0}),
            json!({"suffix": "The end.", "max_tokens": 12, "stop": ["Ships"]}),
        ] {
            a.state().cut_after = None;
            let whole = ask(&proxy, COMPLETIONS, streamed(changes.clone()));
            for count in [0, 1, 3, 7] {
                a.state().cut_after = Some(count);
                let answer = ask(&proxy, COMPLETIONS, streamed(changes.clone()));
                assert_eq!(
                    (&answer.blocks, answer.usage),
                    (&whole.blocks, whole.usage),
                    "{changes} {count}"
                );
                assert_eq!(answer.rescued.as_deref(), Some("cut"));
                let rescue =
                    b.state().requests.iter().rfind(|(_, body)| body["stream"] == true).cloned();
                assert_eq!(rescue.unwrap().1["suffix"], changes["suffix"]);
            }
        }
    }
}

#[test]
fn the_servers_own_limit_covers_the_whole_answer() {
    let (a, b) = (Front::of(StandIn::new(Vllm)), Front::of(StandIn::new(Vllm)));
    let proxy = proxy_for(&[a.url(), b.url()], 1, "");
    a.state().cut_after = Some(5);
    let body = streamed(json!({"model": crate::support::MODEL, "prompt": prompt("")})).to_string();
    let answer = super::judge::read(COMPLETIONS, &proxy.send("POST", COMPLETIONS, &[], &body));
    assert_eq!((answer.usage.1, &*answer.blocks[0].0), (16, "length"));
}

#[test]
fn only_the_prompt_that_loops_moves() {
    let picky = |call: &crate::support::Call| {
        if call.prompt.contains("Again.") { looping() } else { Script::of(STORY) }
    };
    let (a, b) = (Front::of(StandIn::new(Vllm).decides(picky)), Front::of(StandIn::new(Vllm)));
    let proxy = proxy_for(&[a.url(), b.url()], 1, "");
    let changes = json!({"prompt": [prompt(""), prompt("Again. ")], "seed": 5});
    for changes in [changes.clone(), streamed(changes)] {
        let answer = ask(&proxy, COMPLETIONS, changes);
        assert_eq!(answer.blocks, vec![("stop".into(), STORY.into()); 2]);
    }
    let (_, rescue) =
        b.state().requests.iter().rfind(|(_, body)| body["stream"] == true).cloned().unwrap();
    assert!(rescue["prompt"].as_str().unwrap().starts_with(&prompt("Again. ")), "{rescue}");
    assert_eq!(rescue["seed"], 5);
}

#[test]
fn an_echo_is_no_loop_and_survives_the_end_of_one() {
    let (model, a) = (Model::chatml(), Front::of(StandIn::new(Vllm)));
    let text = prompt(&"All work and no play. ".repeat(200));
    let proxy = proxy_for(&[a.url()], 1, "guard.on_loop = 'stop'");
    for given in [json!(text), json!(model.encode(&text))] {
        let changes = json!({"prompt": given, "echo": true});
        for changes in [changes.clone(), streamed(changes)] {
            assert_eq!(ask(&proxy, COMPLETIONS, changes).text_of("stop"), format!("{text}{STORY}"));
        }
    }
    assert_eq!(proxy.metric("loops_total", &[]), 0);

    // A prompt that repeats so would excuse the loop.
    let text = prompt("Voilà. ");
    a.chat.now_says(looping());
    let upstream = proxy_for(&[a.url()], 1, "guard.on_loop = 'stop'\nguard.stream_upstream = true");
    let ended = |proxy, changes| ask(proxy, COMPLETIONS, changes).text_of("plumbline:loop");
    assert_eq!(
        ended(&proxy, json!({"prompt": text, "echo": true})),
        format!("{text}{BEFORE_LOOP}")
    );
    assert_eq!(ended(&upstream, json!({})), BEFORE_LOOP);
    assert!(ended(&proxy, streamed(json!({"prompt": text, "echo": true}))).starts_with(&text));
}
