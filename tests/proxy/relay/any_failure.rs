//! For any chunking and any point of failure, the client's stream is well formed, with no text lost
//! or doubled. The oracle is a healthy server, asked directly.

use fastrand::Rng;
use plumbline_test_support::*;
use serde_json::{Value, json};

const FAULTS: [Fault; 7] = [
    Fault::Cut,
    Fault::CutInsideEvent,
    Fault::EndEarly,
    Fault::Error,
    Fault::Finish("abort"),
    Fault::Status(500),
    Fault::HangUp,
];

fn pick<T: Clone>(rng: &mut Rng, items: &[T]) -> T {
    items[rng.usize(..items.len())].clone()
}

fn random_request(rng: &mut Rng) -> (String, Value) {
    let call = "<tool_call>log={\"keeper\": \"上海\"}</tool_call>";
    let (content, mut fields) = match rng.u8(..6) {
        0 => (format!("The keeper climbed.\n{call}"), json!({"tools": tools(CHAT)})),
        1 => ("{\"keeper\": \"上海\"}".into(), json!({"response_format": {"type": "json_object"}})),
        2 => (STORY.into(), json!({"stop": pick(rng, &["none ran", "never said", "🌊"])})),
        _ => (STORY.into(), json!({})),
    };
    if rng.u8(..4) == 0 {
        fields["n"] = json!(2);
    }
    if rng.bool() {
        fields["stream_options"] = json!({"include_usage": true});
    }
    let thought =
        if rng.bool() { format!("<think>\n{THOUGHT}\n</think>\n\n") } else { String::new() };
    (thought + &content, streamed(fields))
}

fn check(seed: u64, has_model: bool) {
    let cases = std::env::var("PLUMBLINE_CASES").map_or(25, |cases| cases.parse().unwrap());
    let (mut rng, oracle) = (Rng::with_seed(seed), healthy_backend());
    let folder = Model::chatml();
    let model = if has_model { folder.config() } else { String::new() };
    let servers = Dialect::ALL.map(|dialect| (dialect, MockBackend::new(dialect).start()));
    for first in 0..servers.len() {
        let [a, b, c] = [0, 1, 2].map(|next| &servers[(first + next) % servers.len()]);
        let proxy =
            Proxy::in_front_of(&[&a.1, &b.1, &c.1], &format!("{model}guard.retry_burst = 1000"));
        for _ in 0..cases {
            let (text, mut request) = random_request(&mut rng);
            if [a.0, b.0, c.0].contains(&Edgellm) {
                request.as_object_mut().unwrap().remove("n");
            }
            // The first backend fails, the second may, and the third is healthy.
            let scripts = [70, 100, 0].map(|span| Script {
                fault: (span > 0).then(|| (rng.usize(..span), pick(&mut rng, &FAULTS))),
                stride: pick(&mut rng, &[1, 1, 2, 5]),
                piece: pick(&mut rng, &[3, 50, usize::MAX, usize::MAX]),
                ..Script::of(&text)
            });
            [a, b, c]
                .iter()
                .zip(&scripts)
                .for_each(|(server, script)| server.1.set_script(script.clone()));
            oracle.set_script(Script::of(&text));

            let (mut got, expected) =
                (proxy.chat(request.clone()).stream(), oracle.chat(&request).stream());
            for choice in &mut got.choices {
                choice.reasoning_field = choice.reasoning_field.and(Some("reasoning"));
            }
            let case = format!("{:?}\n{request}\n{scripts:?}", [a.0, b.0, c.0]);
            assert_eq!(got.choices, expected.choices, "{case}");
            let prompt_tokens = |answer: &ChatAnswer| answer.usage.map(|(prompt, _)| prompt);
            // Each server writes tools into the prompt in its own way.
            if request["tools"].is_null() {
                assert_eq!(prompt_tokens(&got), prompt_tokens(&expected), "{case}");
            }
        }
        assert!(proxy.metric("failovers_total", &[]) > 0);
    }
}

#[test]
fn random_failures_change_no_answer_with_a_model() {
    check(1, true);
}

#[test]
fn random_failures_change_no_answer_without_a_model() {
    check(2, false);
}
