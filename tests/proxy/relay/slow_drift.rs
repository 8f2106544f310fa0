//! A few good tokens, then a growing stutter and paragraphs that return, all inside `<think>`.

use plumbline_test_support::*;
use serde_json::json;

const START: &str = "<think>\nThey want a short tale, so mention";

fn stutter() -> String {
    let words = "the stairs and the lamp of a tower on the coast where ships pass by night";
    let words = words.split(' ').cycle().take(90).enumerate();
    words.map(|(number, word)| format!(" {word}").repeat(2 + number / 4)).collect()
}

fn paragraphs() -> String {
    let (openers, verbs) = (["Wait", "Also", "Hmm", "So", "Okay"], ["cover", "explain", "list"]);
    let paragraph = |number: usize| {
        format!(
            "\n\n{}, the user is asking about the keeper of the lighthouse. I need to {} the stairs, \
             the oil and the vessels, and maybe the weather along the coast as well.",
            openers[number % 5],
            verbs[number / 2 % 3]
        )
    };
    (0..60).map(paragraph).collect()
}

#[test]
fn stutter_and_reworded_paragraphs_in_reasoning_are_rescued() {
    let a = MockBackend::new(Trtllm).start();
    let b = scripted_backend(Script::of(story_with_reasoning()));
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    for drift in [stutter(), paragraphs()] {
        a.set_script(Script { stride: 4, ..Script::of(format!("{START}{drift}")).running_out() });
        let answer = proxy.chat(streamed(json!({"temperature": 0.5}))).stream();
        let choice = &answer.choices[0];
        assert_eq!((choice.content.trim(), answer.rescued.as_deref()), (STORY, Some("loop")));
        assert_eq!(choice.reasoning_field, Some("reasoning_content"));
        assert!(choice.reasoning.ends_with(" stairs and vessels, then finish.\n"));
        assert!(choice.reasoning.len() < drift.len() / 4, "{}", choice.reasoning);
    }
}
