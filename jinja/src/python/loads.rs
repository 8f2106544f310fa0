//! `json.loads`. serde_json alone would not do: it turns long integers and `-0` into floats and
//! refuses `NaN` and `1e999`, and each of those changes a prompt.

use super::{Dict, Exception, Result, Value, exception, meter};

/// Bounds the memory of a request made of nothing but tiny values.
const MAX_VALUES: usize = 1 << 20;
const MAX_DEPTH: usize = 128;

/// Parses JSON texts, which share one limit on their number of values.
pub struct Loader {
    values_left: usize,
}

impl Default for Loader {
    fn default() -> Self {
        Self { values_left: MAX_VALUES }
    }
}

impl Loader {
    /// Parses one JSON text.
    pub fn load(&mut self, json: &str) -> Result<Value> {
        let mut parser = Parser { json, at: 0, depth: 0, values_left: &mut self.values_left };
        let value = meter::nested(|| parser.value())?;
        if parser.rest().is_empty() { Ok(value) } else { Err(parser.unexpected()) }
    }

    /// Whether the limit on values is used up, so that every further text fails.
    pub fn is_exhausted(&self) -> bool {
        self.values_left == 0
    }
}

struct Parser<'a> {
    json: &'a str,
    at: usize,
    depth: usize,
    values_left: &'a mut usize,
}

impl<'a> Parser<'a> {
    /// What is left after white space.
    fn rest(&mut self) -> &'a str {
        let rest = self.json[self.at..].trim_start_matches([' ', '\n', '\r', '\t']);
        self.at = self.json.len() - rest.len();
        rest
    }

    fn eat(&mut self, word: &str) -> bool {
        let found = self.rest().starts_with(word);
        self.at += if found { word.len() } else { 0 };
        found
    }

    fn unexpected(&self) -> Exception {
        exception!("not valid JSON at byte {}", self.at)
    }

    fn value(&mut self) -> Result<Value> {
        let too_many = || exception!("more than {MAX_VALUES} JSON values");
        *self.values_left = self.values_left.checked_sub(1).ok_or_else(too_many)?;
        if self.rest().starts_with('"') {
            self.string()
        } else if self.eat("{") {
            let mut dict = Dict::default();
            self.items("}", |parser| {
                let key = parser.string()?;
                if parser.eat(":") {
                    dict.insert(key, parser.value()?)
                } else {
                    Err(parser.unexpected())
                }
            })?;
            Ok(dict.into())
        } else if self.eat("[") {
            let mut items = Vec::new();
            self.items("]", |parser| parser.value().map(|item| items.push(item)))?;
            Value::list(items)
        } else {
            self.word()
        }
    }

    fn items(&mut self, close: &str, mut item: impl FnMut(&mut Self) -> Result<()>) -> Result<()> {
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return Err(exception!("JSON nests more than {MAX_DEPTH} deep"));
        }
        let mut first = true;
        while !self.eat(close) {
            if !std::mem::take(&mut first) && !self.eat(",") {
                return Err(self.unexpected());
            }
            item(self)?;
        }
        self.depth -= 1;
        Ok(())
    }

    fn string(&mut self) -> Result<Value> {
        let mut strings = serde_json::Deserializer::from_str(self.rest()).into_iter::<String>();
        let string = strings.next().and_then(|string| string.ok());
        let string =
            string.ok_or_else(|| exception!("not a valid JSON string at byte {}", self.at))?;
        self.at += strings.byte_offset();
        Ok(string.into())
    }

    fn word(&mut self) -> Result<Value> {
        let rest = self.rest();
        let end = rest.find(|c: char| !c.is_ascii_alphanumeric() && !"+-.".contains(c));
        let word = &rest[..end.unwrap_or(rest.len())];
        let is_number = || serde_json::from_str::<&serde_json::value::RawValue>(word).is_ok();
        let value = match word {
            "null" => Value::None,
            "true" | "false" => Value::Bool(word == "true"),
            _ if !["NaN", "Infinity", "-Infinity"].contains(&word) && !is_number() => {
                return Err(self.unexpected());
            }
            _ if word.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-') => {
                word.parse().map_or_else(|_| Value::BigInt(word.into()), Value::Int)
            }
            _ => Value::Float(word.parse().map_err(|_| self.unexpected())?),
        };
        self.at += word.len();
        Ok(value)
    }
}
