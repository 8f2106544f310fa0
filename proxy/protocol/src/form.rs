//! A `multipart/form-data` body, read in place.
//!
//! Parsers for forms copy each part out and forget where it stood. We need the opposite: the
//! recording untouched, and the place of one short field, to put a backend's name for the model there.

use std::ops::Range;

use bytes::Bytes;
use http::HeaderMap;
use http::header::CONTENT_TYPE;
use memchr::memmem;

/// Real forms have a few dozen. One with more is relayed without being guarded.
const MAX_FIELDS: usize = 1024;

pub struct Form {
    body: Bytes,
    /// Each field's name, and where its value stands.
    fields: Vec<(Bytes, Range<usize>)>,
}

impl Form {
    pub fn parse(headers: &HeaderMap, body: Bytes) -> Option<Self> {
        let content_type = headers.get(CONTENT_TYPE)?.as_bytes();
        let delimiter = [b"\r\n--", parameter(content_type, "boundary")?].concat();
        let finder = memmem::Finder::new(&delimiter);
        // The first delimiter needs no line before it.
        let mut at = memmem::find(&body, &delimiter[2..])? + delimiter.len() - 2;
        let mut fields = Vec::new();
        while !body[at..].starts_with(b"--") {
            let end = at + finder.find(&body[at..]).filter(|_| fields.len() < MAX_FIELDS)?;
            let head = &body[at..at + memmem::find(&body[at..end], b"\r\n\r\n")?];
            fields.push((body.slice_ref(name_in(head)?), at + head.len() + 4..end));
            at = end + delimiter.len();
        }
        Some(Self { body, fields })
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        str::from_utf8(&self.body[self.place_of(name)?]).ok()
    }

    /// The body with another value in one field. A field that it lacks is not added.
    pub fn with(&self, name: &str, value: &str) -> Bytes {
        let Some(old) = self.place_of(name) else { return self.body.clone() };
        [&self.body[..old.start], value.as_bytes(), &self.body[old.end..]].concat().into()
    }

    /// Of several fields with one name, servers take the last.
    fn place_of(&self, name: &str) -> Option<Range<usize>> {
        self.fields.iter().rfind(|(own, _)| own == name).map(|(_, place)| place.clone())
    }
}

fn name_in(head: &[u8]) -> Option<&[u8]> {
    let disposition = (head.split(|&byte| byte == b'\n'))
        .find_map(|line| strip_name(line, "content-disposition", b':'))?;
    parameter(disposition, "name")
}

fn parameter<'a>(header: &'a [u8], name: &str) -> Option<&'a [u8]> {
    let value = header.split(|&byte| byte == b';').find_map(|part| strip_name(part, name, b'='))?;
    Some(value.strip_prefix(b"\"").and_then(|rest| rest.strip_suffix(b"\"")).unwrap_or(value))
}

fn strip_name<'a>(pair: &'a [u8], name: &str, separator: u8) -> Option<&'a [u8]> {
    let (own, value) = pair.split_at(memchr::memchr(separator, pair)?);
    own.trim_ascii().eq_ignore_ascii_case(name.as_bytes()).then(|| value[1..].trim_ascii())
}

#[cfg(test)]
mod tests {
    use super::*;

    const BODY: &str = "--x y\r\n\
        Content-Disposition: form-data; filename=\"model\"; name=\"file\"\r\n\
        Content-Type: audio/wav\r\n\r\nRIFF\r\n\r\n--x\r\n--x y\r\n\
        content-disposition: form-data; name=model\r\n\r\nold\r\n--x y\r\n\
        Content-Disposition: form-data; name=\"prompt\"\r\n\r\n\r\n--x y--\r\n";

    fn parse(body: &[u8]) -> Option<Form> {
        let content_type = "multipart/form-data; charset=utf-8; Boundary=\"x y\"".parse().unwrap();
        Form::parse(&[(CONTENT_TYPE, content_type)].into_iter().collect(), body.to_vec().into())
    }

    #[test]
    fn one_value_changes_and_no_other_byte() {
        let form = parse(BODY.as_bytes()).unwrap();
        let values = ["file", "model", "prompt", "stream"].map(|name| form.get(name));
        assert_eq!(values, [Some("RIFF\r\n\r\n--x"), Some("old"), Some(""), None]);
        assert_eq!(form.with("model", "newer"), BODY.replace("old", "newer"));
        assert_eq!(form.with("stream", "true"), BODY);
    }

    #[test]
    fn a_form_that_is_cut_or_damaged_is_not_read_past_its_end() {
        for length in 0..BODY.len() - 2 {
            assert!(parse(&BODY.as_bytes()[..length]).is_none(), "{length}");
        }
        for at in 0..BODY.len() {
            let mut damaged = BODY.as_bytes().to_vec();
            damaged.remove(at);
            assert!(parse(&damaged).is_none_or(|form| form.with("absent", "") == damaged));
        }
    }
}
