//! No text crosses a seam before the backend has shown that it goes on from the right place.

use plumbline_test_support::*;
use serde_json::json;

fn cut(text: &str, steps: usize) -> RunningBackend {
    scripted_backend(Script::of(text).fails_after(steps, Fault::Cut))
}

#[test]
fn ids_that_are_ignored_after_a_good_probe_never_double_the_answer() {
    // By the prompt's length, and by the text alone.
    for (lacks_early_usage, steps) in [(false, 1), (false, 12), (true, 3), (true, 12)] {
        let b = MockBackend::new(Vllm).with(|b| b.lacks_early_usage = lacks_early_usage).start();
        let a = cut(STORY, steps);
        let proxy = Proxy::in_front_of(&[&a, &b], &Model::chatml().config());
        b.begin_to_ignore_ids();
        assert_eq!(proxy.chat(streamed(json!({}))).stream().content(), STORY);
        proxy.expect_metric("failovers_total", &["method=prefill"], 1);
    }
}

#[test]
fn a_server_that_closes_an_open_message_is_never_handed_one() {
    let b = Release::Vllm0_36.backend().with(|b| b.ignores_prefill = true);
    let b = b.script(Script::of("<think>\nAgain.\n</think>\n\nOnce there was a keeper.")).start();
    let a = cut(&story_with_reasoning(), 25);
    let answer = Proxy::in_front_of(&[&a, &b], "").chat(streamed(json!({}))).stream();
    assert!(answer.error.is_some() && STORY.starts_with(answer.content().trim()));
    assert!(b.calls().iter().all(|call| call.body.get("continue_final_message").is_none()));
}

#[test]
fn a_thought_is_never_left_open_in_a_prompt_that_has_closed_one() {
    for ignores_ids in [false, true] {
        let b = MockBackend::new(Vllm)
            .with(|b| (b.closes_thoughts, b.ignores_ids) = (true, ignores_ids));
        let (a, b) =
            (cut(&story_with_reasoning(), 6), b.script(Script::of(story_with_reasoning())).start());
        let answer = Proxy::in_front_of(&[&a, &b], "").chat(streamed(json!({}))).stream();
        assert_eq!((answer.choices[0].reasoning.trim(), answer.content().trim()), (THOUGHT, STORY));
        let [call] = &b.calls()[..] else { panic!("{:?}", b.calls()) };
        assert!(call.is_forced != ignores_ids && !call.prompt.contains("</think>"));
    }
}

#[test]
fn an_answer_after_another_thought_follows_the_half_that_the_client_has() {
    let a = cut(&story_with_reasoning(), 6);
    for (second, is_rescued) in [
        (format!("<think>\nOtherwise.\n</think>\n\n{STORY}"), true),
        ("<think>\nOtherwise.".into(), false),
    ] {
        let b = MockBackend::new(Edgellm).script(Script::of(second)).start();
        let answer = Proxy::in_front_of(&[&a, &b], "").chat(streamed(json!({}))).stream();
        assert!(THOUGHT.starts_with(answer.choices[0].reasoning.trim()));
        assert_eq!(
            (answer.content().trim() == STORY, answer.error.is_none()),
            (is_rescued, is_rescued)
        );
    }
}

#[test]
fn the_limit_covers_chunks_of_many_tokens() {
    for release in [Release::Trtllm1_2_1, Release::TrtllmNewest] {
        let script = Script { stride: 10, ..Script::of(STORY) }.fails_after(2, Fault::Cut);
        let (a, b) = (release.backend().script(script).start(), release.backend().start());
        let request = streamed(json!({"max_tokens": 24}));
        let answer = Proxy::in_front_of(&[&a, &b], "").chat(request.clone()).stream();
        assert_eq!(answer.content(), b.chat(&request).stream().content(), "{release:?}");
    }
}

#[test]
fn blocks_that_a_prefill_server_has_freed_are_not_asked_for_again() {
    let (a, b) = (cut(STORY, 5), healthy_backend());
    let params =
        json!({"kv_transfer_params": {"do_remote_prefill": true, "remote_block_ids": [4, 5]}});
    assert_eq!(Proxy::in_front_of(&[&a, &b], "").chat(streamed(params)).stream().content(), STORY);
    assert!(
        a.last_call().body["kv_transfer_params"].is_object() && !b.last_call().prefix.is_empty()
    );
    assert!(b.last_call().body.get("kv_transfer_params").is_none());
}
