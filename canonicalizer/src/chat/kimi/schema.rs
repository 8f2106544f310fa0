//! The part of JSON Schema that Kimi's tokenizer can show as a type.

use foldhash::{HashMap, HashSet};
use plumbline_jinja::{Exception, Value, exception, to_text};

pub enum Failure {
    /// Kimi's code gives up on such a schema, and the template then prints all tools as JSON.
    Inexpressible,
    /// The schema is malformed, or too large.
    Refused(Exception),
}

impl From<Exception> for Failure {
    fn from(error: Exception) -> Self {
        Self::Refused(error)
    }
}

pub type Result<T> = std::result::Result<T, Failure>;

pub struct Type<'a> {
    pub description: &'a str,
    /// Such as `maximum: 9, minimum: 1`.
    pub bounds: String,
    pub shape: Shape<'a>,
}

pub enum Shape<'a> {
    Written(String),
    Array(Box<Type<'a>>),
    AnyOf(Vec<Type<'a>>),
    Object(Object<'a>),
}

pub struct Object<'a> {
    pub properties: Vec<Property<'a>>,
    /// The type of any further properties.
    pub others: Option<Box<Shape<'a>>>,
}

pub struct Property<'a> {
    pub name: &'a str,
    pub is_optional: bool,
    pub default: Option<&'a Value>,
    pub kind: Type<'a>,
}

/// Reads one function's schema. A reference holds only after its definition has been met.
#[derive(Default)]
pub struct Reader<'a> {
    pub definitions: Vec<(&'a str, &'a Value)>,
    places: HashMap<&'a str, usize>,
    pub refers_to_root: bool,
}

impl<'a> Reader<'a> {
    pub fn read(&mut self, schema: &'a Value) -> Result<Type<'a>> {
        let word = |word: &str| Shape::Written(word.to_owned());
        let entries = match schema {
            Value::Dict(entries) if schema.is_true() => entries,
            Value::Dict(_) | Value::Bool(_) => {
                let shape = word(if matches!(schema, Value::Bool(false)) { "null" } else { "any" });
                return Ok(Type { description: "", bounds: String::new(), shape });
            }
            _ => return Err(Failure::Inexpressible),
        };
        let mut bounded_by: &[&str] = &[];
        let shape = if let Some(target) = entries.get("$ref") {
            word(self.resolve(target.str()?)?)
        } else if let Some(choices) = entries.get("anyOf") {
            Shape::AnyOf(list(choices)?.iter().map(|it| self.read(it)).collect::<Result<_>>()?)
        } else if let Some(values) = entries.get("enum") {
            Shape::Written(enumeration(list(values)?, entries.get("type"))?)
        } else {
            let kind = entries.get("type").ok_or(Failure::Inexpressible)?;
            bounded_by = bounds_of(kind.as_str());
            match kind.as_str() {
                None => Shape::Written(union(list(kind)?)?),
                Some("object") => Shape::Object(self.object(schema)?),
                Some("array") => {
                    let items = schema.field("items").filter(|items| items.is_true());
                    Shape::Array(self.read(items.unwrap_or(&Value::Bool(true)))?.into())
                }
                Some("integer") => word("number"),
                Some(name) => word(name),
            }
        };
        let mut bounds = Vec::new();
        for (key, value) in bounded_by.iter().filter_map(|key| Some((key, entries.get(key)?))) {
            bounds.push(format!("{key}: {}", &*to_text(value)?));
        }
        Ok(Type { description: description(schema)?, bounds: bounds.join(", "), shape })
    }

    pub fn object(&mut self, schema: &'a Value) -> Result<Object<'a>> {
        let definitions = schema.field("$defs").map(Value::dict).transpose()?;
        for (name, definition) in definitions.into_iter().flat_map(|all| all.iter()) {
            let (name, next) = (name.str()?, self.definitions.len());
            let place = *self.places.entry(name).or_insert(next);
            self.definitions.splice(place..next.min(place + 1), [(name, definition)]);
        }
        let others = match schema.field("additionalProperties") {
            None => None,
            Some(Value::Bool(false)) => Some(Shape::Written("never".into())),
            Some(others @ (Value::Bool(true) | Value::Dict(_))) => Some(self.read(others)?.shape),
            Some(other) => return Err(other.is_not("a schema").into()),
        };
        let mut object = Object { properties: Vec::new(), others: others.map(Box::new) };
        let entries = schema.dict()?;
        let Some(properties) = entries.get("properties") else { return Ok(object) };
        let required = match entries.get("required") {
            Some(Value::None | Value::Bool(_)) => return Err(Failure::Inexpressible),
            names => names.map(list).transpose()?.unwrap_or_default(),
        };
        let required: HashSet<_> =
            required.iter().map(Value::str).collect::<plumbline_jinja::Result<_>>()?;
        for (name, schema) in properties.as_dict().ok_or(Failure::Inexpressible)?.iter() {
            let (name, default, kind) = (name.str()?, schema.field("default"), self.read(schema)?);
            let is_optional = !required.contains(name);
            object.properties.push(Property { name, is_optional, default, kind });
        }
        Ok(object)
    }

    fn resolve(&mut self, target: &'a str) -> Result<&'a str> {
        if target == "#" {
            self.refers_to_root = true;
            return Ok("parameters");
        }
        let name = target.strip_prefix("#/$defs/").and_then(|path| path.rsplit('/').next());
        name.filter(|name| self.places.contains_key(name)).ok_or(Failure::Inexpressible)
    }
}

pub fn description(holder: &Value) -> Result<&str> {
    Ok(holder.field("description").map_or(Ok(""), Value::str)?)
}

fn bounds_of(kind: Option<&str>) -> &'static [&'static str] {
    match kind {
        Some("string") => &["maxLength", "minLength", "pattern"],
        Some("number" | "integer") => &["maximum", "minimum"],
        Some("array") => &["maxItems", "minItems"],
        _ => &[],
    }
}

fn enumeration(values: &[Value], kind: Option<&Value>) -> Result<String> {
    let is_null = |kind: &Value| kind.as_str() == Some("null");
    let kind = match kind.and_then(Value::as_list) {
        None => kind,
        Some([only]) => Some(only),
        Some([null, other] | [other, null]) if is_null(null) => Some(other),
        Some(_) => return Err(Failure::Inexpressible),
    };
    let write = |value: &Value| {
        // To Python, true and false are integers too.
        let is_integer = matches!(value, Value::Int(_) | Value::BigInt(_) | Value::Bool(_));
        let fits = match kind.and_then(Value::as_str) {
            Some("string") => value.as_str().is_some(),
            Some("number") => is_integer || matches!(value, Value::Float(_)),
            Some("integer") => is_integer,
            Some("boolean") => matches!(value, Value::Bool(_)),
            _ => true,
        };
        match value.as_str() {
            _ if !fits && !value.is_none() => Err(Failure::Inexpressible),
            Some(text) => Ok(format!("\"{text}\"")),
            None => Ok(to_text(value)?.to_string()),
        }
    };
    Ok(values.iter().map(write).collect::<Result<Vec<_>>>()?.join(" | "))
}

fn union(kinds: &[Value]) -> Result<String> {
    let names = kinds.iter().map(|kind| match kind.as_str() {
        Some(name @ ("string" | "number" | "boolean" | "null")) => Ok(name),
        Some("integer") => Ok("number"),
        Some("object") => Ok("{}"),
        Some("array") => Ok("Array<any>"),
        _ => Err(Failure::Inexpressible),
    });
    Ok(names.collect::<Result<Vec<_>>>()?.join(" | "))
}

fn list(value: &Value) -> Result<&[Value]> {
    let malformed = || exception!("a tool's schema has {} in place of a list", value.type_name());
    Ok(value.as_list().ok_or_else(malformed)?)
}
