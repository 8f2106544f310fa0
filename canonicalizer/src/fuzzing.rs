//! What must hold for any input to this crate's parsers. `fuzz/` searches for one where it doesn't.
#![allow(clippy::unwrap_used, clippy::expect_used)]

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD};
use plumbline_jinja::Dict;
use serde_json::json;

use crate::profile::Profile;
use crate::request::Request;
use crate::vision::image;

/// An image has one size, however its data URL is spelt, and that size is within the limit.
pub fn image(file: &[u8]) {
    let encoded = STANDARD.encode(file);
    let lines = encoded.as_bytes().chunks(76).map(String::from_utf8_lossy);
    let spellings = [
        format!("data:image/png;base64,{encoded}"),
        format!("DATA:;base64,{}", STANDARD_NO_PAD.encode(file)),
        format!("data:image/jpeg;name=a;base64,{}\n", Vec::from_iter(lines).join("\r\n")),
    ];
    let sizes = spellings.map(|url| {
        assert_eq!(image::data_url_bytes(&url).unwrap(), file);
        let image = image::read(Some(&url)).ok()??;
        Some([image.stored, image.upright].map(|size| (size.width, size.height)))
    });
    assert!(sizes.iter().all(|size| *size == sizes[0]));
    if let Some([(width, height), upright]) = sizes[0] {
        assert!(width >= 1.0 && height >= 1.0 && width * height < 2e8);
        assert!([(width, height), (height, width)].contains(&upright));
    }
    let _ = image::read(Some(&String::from_utf8_lossy(file)));
}

/// Any text is read as a request or refused.
pub fn request(bytes: &[u8]) {
    let Ok(text) = str::from_utf8(bytes) else { return };
    for as_is in [false, true] {
        let _ = Request::parse(text, &Dict::default(), as_is);
    }
}

/// Any profile that loads keeps a user's text whole, even text that looks like its placeholders.
pub fn profile(bytes: &[u8]) {
    let Ok(profile) = Profile::parse("fuzzed", &String::from_utf8_lossy(bytes)) else { return };
    let text = " {images}{trigger}{text} ";
    let image = json!({"type": "image_url", "image_url": {"url": "data:,"}});
    for content in [json!(text), json!([image, {"type": "text", "text": text}])] {
        let user = json!({"role": "user", "content": content});
        let [system, assistant] =
            ["system", "assistant"].map(|it| json!({"role": it, "content": "a"}));
        for body in [
            json!({"messages": [user]}),
            json!({"messages": [system, user], "bot_task": "think"}),
            json!({"messages": [user, assistant], "continue_final_message": true}),
        ] {
            let request = Request::parse(&body.to_string(), &Dict::default(), false).ok().unwrap();
            if let Ok(segments) = profile.lay_out(&request) {
                assert!(segments.concat().contains(text), "{segments:?}");
            }
        }
    }
}

#[test]
fn the_properties_hold_for_the_seeds() {
    for (target, check) in [("image", image as fn(&[u8])), ("json", request), ("profile", profile)]
    {
        for seed in std::fs::read_dir(format!("../fuzz/seeds/{target}")).unwrap() {
            check(&std::fs::read(seed.unwrap().path()).unwrap());
        }
    }
}
