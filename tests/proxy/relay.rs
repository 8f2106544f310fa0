//! Healthy traffic goes through as it came.

use serde_json::json;

use crate::support::*;

#[test]
fn a_healthy_answer_arrives_byte_for_byte_from_every_server() {
    for dialect in Dialect::ALL {
        let a = StandIn::new(dialect).start();
        let proxy = Proxy::before(&[&a], &Model::chatml().config());
        for piece in [1, 7, usize::MAX] {
            a.now_says(Script { piece, ..Script::of(STORY) });
            let reply = proxy.chat(streamed(json!({"stream_options": {"include_usage": true}})));
            assert_eq!(reply.body, a.last_call().sent);
            assert_eq!(reply.stream().content(), STORY);

            let reply = proxy.chat(whole(json!({})));
            assert_eq!(reply.body, a.last_call().sent);
            assert_eq!((reply.whole().content(), reply.whole().rescued), (STORY, None));
            assert_eq!(reply.header("x-served-by"), Some("stand-in"));
        }
        proxy.expect("answers_total", &["outcome=complete"], 6);
        proxy.expect("prompt_checks_total", &["result=same"], 6);
    }
}
