//! Model profiles.

use plumbline_canonicalizer::{Canonicalizer, Error, Settings};
use serde_json::json;

use crate::model::{Model, ask, assert_fails, image_of, png, text};

fn hunyuan() -> Model {
    Model::new().with("config.json", json!({"model_type": "hunyuan_image_3_moe"}))
}

fn from_file(toml: &str) -> Result<Canonicalizer, Error> {
    let model = Model::new().with("profile.toml", toml);
    let path = model.0.path().join("profile.toml").display().to_string();
    model.load_with(Settings { profile: Some(path), ..Settings::default() })
}

#[test]
fn hunyuans_segments_are_encoded_apart_with_the_trigger_last() {
    let model = hunyuan().load();
    let request = json!({"bot_task": "think", "messages": [
        {"role": "system", "content": " Be brief.\n"},
        {"role": "user", "content": [text("Edit {trigger}."), image_of(&png(8, 8))]},
    ]});
    let prompt = model.canonicalize(&request.to_string()).unwrap();
    let segments = [
        "<|startoftext|>",
        "Be brief.",
        "\n\n",
        "User: ",
        "<img>",
        "Edit {trigger}.",
        "\n\nAssistant: ",
        "<think>",
    ];
    let encode = |text| model.tokenizer().encode(text).unwrap();
    assert_eq!(prompt.text, segments.concat());
    assert_eq!(prompt.token_ids, segments.map(encode).concat());
    assert_ne!(prompt.token_ids, encode(&prompt.text));
    assert_eq!([prompt.token_ids[prompt.placeholders[0].offset]], *encode("<img>"));
    assert!(model.has_profile() && !prompt.expanded);
    assert_eq!(model.stop_ids(), encode("<answer>"));
}

#[test]
fn what_a_profile_has_no_place_for_is_refused() {
    let model = hunyuan();
    assert_eq!(model.text(&ask("a")), "<|startoftext|>User: a\n\nAssistant: ");
    let mut history = json!({"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]});
    assert_fails(model.prompt(&history), "no place for message 1");
    (history["continue_final_message"], history["bot_task"]) = (true.into(), "think".into());
    assert_eq!(model.text(&history), "<|startoftext|>User: a\n\nAssistant: <think>b");
    history["bot_task"] = "vanilla".into();
    assert_fails(model.prompt(&history), "one of recaption, think, think_recaption");
    assert_fails(model.prompt(&ask(vec![image_of(&png(8, 8)); 4])), "at most 3 images");
}

#[test]
fn a_profile_can_be_a_file() {
    let toml = "\u{feff}stop_ids = [7]\r\ndefault_system = 'S'\r\n[segments]\r\n\
        system = ['{text}:']\r\nuser = ['U{text}']\r\nassistant = ['A{text}']\r\ngeneration = ['A{trigger}']\r\n\
        [trigger]\r\nfield = 'mode'\r\ndefault = 'x'\r\nvalues = { x = '!' }\r\n";
    let model = from_file(toml).unwrap();
    let messages = ["user", "assistant", "user"].map(|role| json!({"role": role, "content": "-"}));
    assert_eq!(
        model.canonicalize(&json!({"messages": messages}).to_string()).unwrap().text,
        "S:U-A-U-A!"
    );
    assert_eq!(model.stop_ids(), [7]);

    assert_fails(from_file("[segments]\nuser = ['{txt}']"), "segments.user lacks {text}");
    assert_fails(from_file("stops = []"), "unknown field `stops`");
    let unknown = Settings { profile: Some("hunyuan".into()), ..Settings::default() };
    assert_fails(Model::new().load_with(unknown), "hunyuan-image-3");
}
