//! Limits how many JSON values a guarded request may have.
//!
//! A value can be two bytes in a body and hundreds once it is read, so the limits on bytes don't
//! bound what reading costs.

use bytes::Bytes;
use plumbline_common::json::plain_run;

use crate::json::RequestJson;

/// Room for a prompt of two million token ids.
pub const MAX_VALUES: usize = 1 << 21;
/// For a request that is also written out in chat's words. Tens of thousands of tool calls.
pub const MAX_VALUES_WITH_EQUIVALENT: usize = 1 << 19;

/// `None` if the body isn't a JSON object, or has more than `most` values.
pub fn parse(body: Bytes, most: usize) -> Option<RequestJson> {
    if body.len() > most && values_in(&body) > most { None } else { RequestJson::parse(body) }
}

/// Each value within a list or an object comes after a comma or an opening bracket.
fn values_in(mut json: &[u8]) -> usize {
    let mut values = 0;
    while let Some((byte, rest)) = json.split_first() {
        values += usize::from(matches!(byte, b',' | b'[' | b'{'));
        json = if *byte == b'"' { after_string(rest) } else { rest };
    }
    values
}

fn after_string(mut json: &[u8]) -> &[u8] {
    loop {
        json = match &json[plain_run(json)..] {
            [b'"', rest @ ..] => return rest,
            [b'\\', _, rest @ ..] | [_, rest @ ..] => rest,
            [] => return &[],
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_count_and_text_does_not() {
        let body = r#"{"a,": "[,\",{\\", "b": [1, [2, 3]]}"#;
        assert!(parse(body.into(), 6).is_some());
        assert!(parse(body.into(), 5).is_none());
        for length in 0..body.len() {
            assert!(parse(body[..length].into(), 6).is_none());
        }
    }
}
