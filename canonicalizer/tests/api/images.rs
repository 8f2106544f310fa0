//! Placeholders. Expected counts are those of transformers' processors.

use plumbline_canonicalizer::{Placeholder, image_urls};
use serde_json::{Value, json};

use crate::model::{self, Model, ask, assert_fails, image_at, image_of, png, text};

pub fn template(placeholder: &str) -> String {
    format!(
        "{{% for m in messages %}}{{% for p in m.content %}}\
         {{{{ '{placeholder}' if p.type == 'image' else p.text }}}}{{% endfor %}}{{% endfor %}}"
    )
}

fn vision(placeholder: &str, config: Value) -> Model {
    Model::with_template(&template(placeholder)).with("preprocessor_config.json", config)
}

fn qwen() -> Model {
    vision("<|image_pad|>", json!({"processor_class": "Qwen2_5_VLProcessor"}))
}

fn idefics3() -> Model {
    let images = json!({"size": {"longest_edge": 20}, "max_image_size": {"longest_edge": 10}});
    let config = json!({"processor_class": "Idefics3Processor", "image_seq_len": 1, "image_processor": images});
    Model::with_template(&template("<image>")).with("processor_config.json", config)
}

fn expanded_text(model: &Model, ids: &[u32]) -> String {
    model.load().tokenizer().decode(ids, false).unwrap()
}

#[test]
fn urls_are_listed_in_order_in_every_spelling() {
    let content = json!([
        {"type": "image_url", "image_url": {"url": "a"}},
        {"type": "text", "text": "and", "image_url": "not an image"},
        {"type": "image_url", "image_url": "b"},
        {"type": "video_url", "video_url": {"url": "not an image"}},
        {"type": "input_image", "image_url": "c"},
        {"type": "image", "image": "d"},
        {"type": "image_embeds", "image_embeds": "not a URL"},
        {"type": "image", "url": "e"},
    ]);
    assert_eq!(image_urls(&ask(content).to_string()).unwrap(), ["a", "b", "c", "d", "e"]);
}

#[test]
fn qwen_has_grids_and_mrope_positions() {
    let content = json!([text("x"), image_of(&png(84, 56)), text("y"), image_of(&png(38, 38))]);
    let prompt = qwen().prompt(&ask(content)).unwrap();
    assert_eq!(
        prompt.placeholders,
        [Placeholder { offset: 1, length: 6 }, Placeholder { offset: 8, length: 9 }]
    );
    assert_eq!((prompt.unexpanded_ids.len(), prompt.media, prompt.expanded), (4, 2, true));
    assert_eq!(prompt.grids[0].patches, [1, 4, 6]);
    assert_eq!(
        prompt.positions()[..9],
        [
            [0, 0, 0],
            [1, 1, 1],
            [1, 1, 2],
            [1, 1, 3],
            [1, 2, 1],
            [1, 2, 2],
            [1, 2, 3],
            [4, 4, 4],
            [5, 5, 5]
        ]
    );
}

#[test]
fn each_family_counts_its_own_way() {
    for (placeholder, config, length) in [
        ("<start_of_image>", json!({"processor_class": "Gemma3Processor"}), 256),
        ("<image>", json!({"processor_class": "LlavaNextProcessor", "crop_size": 336}), 2340),
        ("<IMG_CONTEXT>", json!({"processor_class": "InternVLProcessor"}), 3328),
    ] {
        let prompt = vision(placeholder, config).prompt(&ask(json!([image_of(&png(640, 480))])));
        assert_eq!(prompt.unwrap().placeholders[0].length, length, "{placeholder}");
    }
}

#[test]
fn exif_orientation_gives_a_second_reading() {
    let tiff = b"MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0";
    let png = [&png(20, 10)[..], b"\0\0\0\x1aeXIf", tiff].concat();
    let frame = b"\xFF\xC0\0\x0B\x08\0\x0A\0\x14\x01\x01\x11\0";
    let jpeg = [&b"\xFF\xD8\xFF\xE1\0\x22Exif\0\0"[..], tiff, frame].concat();
    let webp =
        [&b"RIFF\0\0\0\0WEBPVP8X\x0A\0\0\0\x08\0\0\0\x13\0\0\x09\0\0EXIF\x1a\0\0\0"[..], tiff]
            .concat();
    let model = idefics3();
    let short = |ids: &[u32]| {
        expanded_text(&model, ids).replace("<fake_token_around_image>", "F").replace("<image>", "I")
    };
    for file in [png, jpeg, webp] {
        let prompt = model.prompt(&ask(json!([image_of(&file)]))).unwrap();
        assert_eq!(short(&prompt.token_ids), "F<row_1_col_1>IF<row_1_col_2>I\n\nF<global-img>IF");
        assert_eq!(
            short(&prompt.exif_alternative.unwrap()),
            "F<row_1_col_1>I\nF<row_2_col_1>I\n\nF<global-img>IF"
        );
    }
}

#[test]
fn an_unknown_size_leaves_the_ids_unexpanded() {
    let known = image_of(&png(99, 99));
    let mut unknown_setting = ask(json!([text("x"), known]));
    unknown_setting["mm_processor_kwargs"] = json!({"patch_size": 3});
    for request in [
        ask(json!([text("x"), image_at("https://example.com/a.png"), known])),
        ask(json!([text("x"), known, {"type": "video_url", "video_url": {"url": "a.mp4"}}])),
        ask(json!([text("x"), known, {"type": "input_audio", "input_audio": {"data": ""}}])),
        unknown_setting,
    ] {
        let prompt = qwen().prompt(&request).unwrap();
        assert!(!prompt.expanded && prompt.token_ids == prompt.unexpanded_ids, "{request}");
        assert_eq!(prompt.placeholders[0], Placeholder { offset: 1, length: 1 });
    }
}

#[test]
fn a_request_may_bound_the_area() {
    let mut request = ask(json!([image_of(&png(2800, 2800))]));
    request["mm_processor_kwargs"] = json!({"min_pixels": 784, "max_pixels": 78400});
    assert_eq!(qwen().prompt(&request).unwrap().token_ids.len(), 100);
    request["mm_processor_kwargs"] = json!({"min_pixels": 4e9, "max_pixels": 4e9});
    assert_fails(qwen().prompt(&request), "exceeds 16 MiB");
    request["mm_processor_kwargs"] = json!({"max_pixels": 0});
    assert_fails(qwen().prompt(&request), "`max_pixels`");
}

#[test]
fn a_processor_adds_the_bos_that_the_template_left_out() {
    let mut tokenizer = model::tokenizer();
    let bos = &tokenizer["added_tokens"][0]["id"];
    let single = json!([{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]);
    tokenizer["post_processor"] = json!({
        "type": "TemplateProcessing", "single": single, "pair": single,
        "special_tokens": {"<s>": {"id": "<s>", "ids": [bos], "tokens": ["<s>"]}},
    });
    let ids_as_text = |model: Model, content| {
        let model = model
            .with("tokenizer.json", &tokenizer)
            .with("tokenizer_config.json", json!({"bos_token": "<s>"}));
        expanded_text(&model, &model.prompt(&ask(content)).unwrap().token_ids)
    };
    assert_eq!(ids_as_text(qwen(), "a"), "<s>a");
    assert_eq!(ids_as_text(qwen(), "<s>a"), "<s>a");
    assert_eq!(ids_as_text(Model::with_template(&template("")), "a"), "a");
}

#[test]
fn bad_images_are_refused() {
    let model = qwen().load();
    let prompt = |part: Value| model.canonicalize(&ask(json!([part])).to_string());
    assert_fails(prompt(image_of(&png(u32::MAX, u32::MAX))), "claims 4294967295×4294967295");
    assert_fails(prompt(image_of(&png(0, 9))), "claims 0×9");
    assert_fails(prompt(image_of(&png(2010, 10))), "more than 200 to 1");
    assert_fails(prompt(image_of(&png(9, 9)[..18])), "header is corrupt");
    assert_fails(prompt(image_of(b"this is no image at all")), "format is not known");
    assert_fails(prompt(image_at("data:image/png;base64,@@@@")), "base64 is invalid");
    let typed = ask(json!([image_of(&png(9, 9)), text("<|image_pad|>")]));
    assert_fails(model.canonicalize(&typed.to_string()), "2 <|image_pad|> for 1 images");
}

#[test]
fn mangled_headers_never_panic() {
    let model = idefics3().load();
    let starts: [&[u8]; 8] = [
        b"\x89PNG\r\n\x1a\n",
        b"\xFF\xD8\xFF",
        b"GIF89a",
        b"BM",
        b"RIFF\0\0\0\0WEBPVP8",
        b"II*\0",
        b"\0\0\0\x18ftyp",
        b"",
    ];
    let mut random = fastrand::Rng::with_seed(1);
    let mut measured = 0;
    for _ in 0..2000 {
        let mut file = random.choice(starts).unwrap().to_vec();
        file.extend(
            (0..random.usize(..48))
                .map(|_| *random.choice(b"\0\0\0\0\x01\x08\xFF\xC0\xE1XL ").unwrap()),
        );
        let prompt = model.canonicalize(&ask(json!([image_of(&file)])).to_string());
        measured += usize::from(prompt.is_ok_and(|prompt| prompt.expanded));
    }
    assert!(measured > 50, "{measured}");
}
