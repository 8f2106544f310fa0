//! The fixed requests that a backend is examined with, at admission and by `check`.

use plumbline_protocol::json::RequestJson;
use serde_json::{Value, json};

/// A red disc on blue, 64 by 64 pixels.
const IMAGE: &str = "data:image/png;base64,\
    iVBORw0KGgoAAAANSUhEUgAAAEAAAABAAQMAAACQp+OdAAAABlBMVEUoWsjmKB6F/xDMAAAAYElEQVR42mNgoD5g\
    /wBl2P+DMv7/bwDTzP//P4Ao+f8fooj///8fYIb8//9/IJr+//+Hyqj///8/KgNIQ0zEYDCCGAfIZuAxGYszMJ0K\
    9wXcX3Cfwv0ODw1E+MBDbMgBANuxeDw9oLdnAAAAAElFTkSuQmCC";

const LETTER: &str = "Dear Marit, the ferry was late again, so I reached the island after dark. \
    The lighthouse keeper lent me a bicycle and pointed out the road to the old weather station. \
    Its roof leaks, but the instruments are sound. Each morning I read the barometer, count the \
    gulls on the northern rocks, and write both numbers in a green notebook. On Thursday a storm \
    tore the flag from its pole and filled the cellar with sand. Please send warm socks, a tin of \
    coffee and the second volume of that book on tides. I shall be home before the apples ripen.";

pub struct Question {
    pub name: &'static str,
    pub request: RequestJson,
}

impl Question {
    pub(super) fn new(name: &'static str, model: &str, mut body: Value) -> Self {
        body["model"] = json!(model);
        body["temperature"] = json!(0);
        Self { name, request: RequestJson::from_value(&body) }
    }

    /// Whether it is only for models that take images.
    pub fn needs_images(&self) -> bool {
        self.name.ends_with("image")
    }
}

/// Greedy, and with no other sampling setting, so that a server's own defaults show.
pub fn questions(model: &str) -> Vec<Question> {
    let user = |content: Value| json!({"messages": [{"role": "user", "content": content}]});
    let say = |text: &str| user(json!(text));
    let mut with_tools = say("Is it raining in Lisbon?");
    with_tools["tools"] = json!([{"type": "function", "function": {
        "name": "weather",
        "description": "Gives the weather in a city.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
        "strict": false,
    }}]);
    let bodies = [
        ("short", say("What is the capital of France?")),
        ("prose", say("Explain why the sky is blue.")),
        (
            "turns",
            json!({"messages": [
                {"role": "system", "content": "You are a patient teacher."},
                {"role": "user", "content": "What is a volcano?"},
                {"role": "assistant", "content": "A mountain from which molten rock escapes."},
                {"role": "user", "content": "How does one form?"},
            ]}),
        ),
        ("spanish", say("¿Qué se necesita para hacer pan en casa?")),
        ("chinese", say("请简单介绍一下长城。")),
        (
            "medium",
            say(&format!(
                "{LETTER}\n\nWhat does the writer do each morning, and why might that be?"
            )),
        ),
        (
            "long",
            say(&format!("{}\nDescribe in your own words what this list is about.", stock_list())),
        ),
        ("tools", with_tools),
        // The image comes first, where servers that move images put it too.
        (
            "image",
            user(
                json!([{"type": "image_url", "image_url": {"url": IMAGE}}, {"type": "text", "text": "Describe this picture."}]),
            ),
        ),
    ];
    bodies.into_iter().map(|(name, body)| Question::new(name, model, body)).collect()
}

/// Text between images, which a server that flattens parts gets wrong. The proxy mends that, so
/// it is no part of an exam.
pub fn captioned_images(model: &str) -> Question {
    let parts = json!([
        {"type": "text", "text": "Before:"},
        {"type": "image_url", "image_url": {"url": IMAGE}},
        {"type": "text", "text": "What is in this picture?"},
    ]);
    Question::new(
        "captioned image",
        model,
        json!({"messages": [{"role": "user", "content": parts}]}),
    )
}

/// About 500 tokens: past a short attention window, and within any model's context.
fn stock_list() -> String {
    let goods = ["rope", "candles", "flour", "nails", "blankets", "lamp oil", "dried figs"];
    let places = ["cellar", "loft", "boathouse", "pantry", "tower"];
    let line = |row: usize| {
        let (good, place) = (goods[row % goods.len()], places[row % places.len()]);
        format!("The {place} holds {} crates of {good}.\n", 2 + row * 7 % 23)
    };
    (0..goods.len() * places.len()).map(line).collect()
}
