//! The keys that let clients in, and the names by which rules and incidents know them.

use std::sync::Arc;

use http::HeaderMap;
use plumbline_common::key;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::{Config, Secret};

const MAX_NAME_BYTES: usize = 128;

/// A key that a client may present.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "Written")]
#[non_exhaustive]
pub struct ClientKey {
    /// Several keys may have one, as while they are rotated.
    pub name: Option<Arc<str>>,
    /// What the client presents.
    pub key: Secret,
}

/// The reader has fetched a variable's or a file's text by now.
#[derive(Deserialize)]
#[serde(untagged, expecting = "a key's `name` must be text")]
enum Written {
    Plain(Secret),
    Named { name: String, key: Secret },
}

impl TryFrom<Written> for ClientKey {
    type Error = String;

    fn try_from(written: Written) -> Result<Self, String> {
        match written {
            Written::Plain(key) => Ok(Self { name: None, key }),
            Written::Named { name, key }
                if (1..=MAX_NAME_BYTES).contains(&name.len())
                    && !name.contains(char::is_control) =>
            {
                Ok(Self { name: Some(name.into()), key })
            }
            Written::Named { .. } => Err(format!(
                "a key's `name` must be printable, and have 1 to {MAX_NAME_BYTES} bytes"
            )),
        }
    }
}

impl JsonSchema for ClientKey {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "ClientKey".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        let [key, env, file] = ["key", "env", "file"].map(|from| {
            serde_json::json!({
                "type": "object",
                "properties": { "name": { "type": "string" }, from: { "type": "string" } },
                "required": [from],
                "additionalProperties": false,
            })
        });
        schemars::json_schema!({
            "title": crate::values::SECRET,
            "anyOf": [{ "type": "string" }, key, env, file],
        })
    }
}

impl Config {
    /// The name of the key that a request presents, if that has one.
    pub(crate) fn client_name(&self, headers: Option<&HeaderMap>) -> Option<&Arc<str>> {
        let presented = headers.and_then(key::presented);
        let mut named = self.client_keys.iter().filter(|it| it.name.is_some());
        named.find(|it| key::is_accepted(presented, [it.key.expose()]))?.name.as_ref()
    }
}
