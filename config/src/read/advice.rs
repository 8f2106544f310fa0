//! Words for a mistake, with its likely fix. None repeats a value, which may be a secret.

use std::ops::Range;

use toml::de::DeValue;

use super::report::Mistake;
use super::tree::Node;
use crate::shape::Shape;
use crate::{suggest, values};

/// Also gives the dotted key that was probably meant.
pub(super) fn of_key(
    typed: &str,
    span: Range<usize>,
    section: Shape,
    path: &[&'static str],
) -> (Mistake, Option<String>) {
    let dotted = |inner: &[&str]| Some([path, inner].concat().join("."));
    let here = Vec::from_iter(section.keys().map(|(name, _)| name));
    let named = |from: Shape| {
        let paths = from.descendants().into_iter().map(|(path, _)| path);
        Vec::from_iter(paths.filter(|path| path.last() == Some(&typed)))
    };
    let (below, anywhere) = (named(section), named(Shape::root()));
    let is_global =
        |key: &Vec<&str>| path.first() == Some(&"rules") && key[..key.len() - 1] == path[1..];

    let (help, meant) = if path.len() > 1 && anywhere.iter().any(is_global) {
        (format!("it holds for all requests, so it goes in {}", header(&path[1..])), None)
    } else if Shape::root().key(typed).is_some() {
        ("it belongs at the top of the file, before any [section]".into(), Some(typed.to_owned()))
    } else if let Some(name) = suggest::closest(typed, here.iter().copied()) {
        (format!("did you mean `{name}`?"), dotted(&[name]))
    } else if let Some(inner) = below.first().filter(|_| !path.is_empty()) {
        (format!("did you mean `{}`?", inner.join(".")), dotted(inner))
    } else if let Some(nearest) = anywhere.first() {
        let peers = anywhere.iter().filter(|key| key.len() == nearest.len());
        let places = suggest::list(peers.map(|key| header(&key[..key.len() - 1])), "or");
        (format!("it belongs in {places}"), Some(nearest.join(".")))
    } else {
        (suggest::closest_or_all(typed, &here, "the keys here are"), None)
    };
    let place = if path.is_empty() { String::new() } else { format!(" in {}", header(path)) };
    (Mistake::at(span, format!("unknown key `{typed}`{place}"), Some(help)), meant)
}

/// For a value that its type has refused, with these words.
pub(super) fn of_value(text: &str, node: &Node, shape: Shape, path: &[&str], why: &str) -> Mistake {
    // serde's own messages name Rust's types, and repeat the value.
    let is_serde =
        ["invalid type", "invalid value", "invalid length"].iter().any(|s| why.starts_with(s));
    if is_serde || !shape.choices().is_empty() {
        of_type(text, node, shape, path)
    } else {
        Mistake::at(node.span(), why.to_owned(), None)
    }
}

pub(super) fn of_type(text: &str, node: &Node, shape: Shape, path: &[&str]) -> Mistake {
    let choices = shape.choices();
    let is_header = text.get(node.span()).is_some_and(|written| written.starts_with('['));
    let help = match (node.get_ref(), shape.json_type()) {
        (DeValue::Table(_), _) if shape.one().is_section() && is_header => {
            Some(format!("write {}, with double brackets", header(path)))
        }
        _ if shape.one().is_section() => Some(match shape.one().required_keys().next() {
            Some(name) => format!("write {}, and `{name} = ...` below it", header(path)),
            None => format!("write {}, and its keys below it", header(path)),
        }),
        (_, Some("array")) => Some("put it in brackets, as `[...]`".into()),
        (DeValue::String(typed), _) if !choices.is_empty() => {
            let name = suggest::closest(typed, choices.iter().copied());
            name.map(|name| format!("did you mean \"{name}\"?"))
        }
        (DeValue::String(typed), Some("number" | "integer"))
            if typed.trim().parse::<f64>().is_ok() =>
        {
            Some("leave out the quotes".into())
        }
        (DeValue::String(typed), Some("boolean")) if typed.parse::<bool>().is_ok() => {
            Some("leave out the quotes".into())
        }
        (DeValue::String(typed), Some("number")) if typed.ends_with('%') => {
            Some("write 5% as 0.05".into())
        }
        (DeValue::Integer(_) | DeValue::Float(_) | DeValue::Boolean(_), Some("string"))
            if shape.example().is_none_or(|_| shape.title() == Some(values::ADDRESS)) =>
        {
            Some("put it in quotes".into())
        }
        _ => None,
    };
    Mistake::at(node.span(), format!("`{}` must be {}", path.join("."), expected(shape)), help)
}

fn expected(shape: Shape) -> String {
    let choices = shape.choices();
    if !choices.is_empty() {
        return suggest::list(choices.iter().map(|choice| format!("\"{choice}\"")), "or");
    }
    let like = shape.example().map(|example| format!(" like {example}")).unwrap_or_default();
    match (shape.json_type(), shape.range()) {
        (Some("object"), _) => "a table".into(),
        (Some("array"), _) if shape.one().is_section() => "a list of tables".into(),
        (Some("array"), _) => "a list".into(),
        (Some("boolean"), _) => "true or false".into(),
        (Some(kind @ ("integer" | "number")), range) => {
            let noun = if kind == "integer" { "a whole number" } else { "a number" };
            match range {
                (Some(least), Some(most)) => format!("{noun} from {least} to {most}"),
                (Some(least), None) => format!("{noun}, {least} or more, and not too large"),
                _ => noun.into(),
            }
        }
        _ => match shape.title() {
            Some(values::ADDRESS) => format!("an address{like}"),
            Some(title) => format!("a {title}{like}"),
            None => format!("text{like}"),
        },
    }
}

/// How the file opens the section at `path`.
pub(super) fn header(path: &[&str]) -> String {
    let shape = path.iter().try_fold(Shape::root(), |shape, name| shape.one().key(name));
    match shape.and_then(Shape::item) {
        Some(_) => format!("[[{}]]", path.join(".")),
        None => format!("[{}]", path.join(".")),
    }
}
