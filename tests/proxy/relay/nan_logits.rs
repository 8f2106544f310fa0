//! Some answers turn into token 0, which is what sampling NaN logits gives.

use plumbline_test_support::*;
use serde_json::json;

#[test]
fn no_run_of_exclamation_marks_reaches_the_client() {
    let (a, b) = (MockBackend::new(Trtllm).start(), healthy_backend());
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    for start in ["", "The keeper climbed"] {
        a.set_script(Script::looping(start, "!"));
        assert_eq!(proxy.chat(streamed(json!({}))).stream().content(), STORY);
        assert_eq!(proxy.chat(whole(json!({}))).whole().content(), STORY);
    }
}

#[test]
#[ignore = "needs PLUMBLINE_TEST_DATA"]
fn what_real_servers_sent_with_a_nan_weight_is_rescued() {
    let data = std::env::var("PLUMBLINE_TEST_DATA").expect("set PLUMBLINE_TEST_DATA");
    for (server, dialect) in [("vllm", Vllm), ("llamacpp", Llamacpp)] {
        let (a, b) = (MockBackend::new(dialect).start(), MockBackend::new(dialect).start());
        let proxy = Proxy::in_front_of(&[&a, &b], "");
        for file in ["nan-chat-stream.response.sse", "nan-chat.response.json"] {
            let body = std::fs::read(format!("{data}/captures/{server}/{file}")).unwrap();
            let stream = file.ends_with("sse");
            a.set_canned(Canned::split(if stream { EVENT_STREAM } else { JSON }, body, 100));
            let reply = proxy.chat_with(&[("x-canned", "1")], whole(json!({"stream": stream})));
            let answer = if stream { reply.stream() } else { reply.whole() };
            assert_eq!(answer.content(), STORY, "{server}/{file}");
        }
    }
}
