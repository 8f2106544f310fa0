//! `json.dumps`, which transformers uses for `tojson` in place of Jinja's HTML-safe one.

use super::{Args, Buffer, Result, Value, exception, meter, operators, print};

/// `json.dumps(value, ensure_ascii=False)`.
pub fn to_json(value: &Value) -> Result<String> {
    tojson(value.clone(), Args::default())?.str().map(str::to_owned)
}

pub fn tojson(value: Value, args: Args) -> Result<Value> {
    let [ascii, indent, separators, sort] =
        args.bind(["ensure_ascii", "indent", "separators", "sort_keys"])?;
    let indent = match indent.filter(|indent| !indent.is_none()) {
        Some(text) if text.as_str().is_some() => Some(text),
        Some(width) => Some(Buffer::build(|out| out.repeat(" ", width.count()?))?),
        None => None,
    };
    let separators = separators.filter(|v| !v.is_none()).map(|v| v.to_vec()).transpose()?;
    let (comma, colon) = match separators.as_deref() {
        None => (if indent.is_some() { "," } else { ", " }, ": "),
        Some([comma, colon]) => (comma.str()?, colon.str()?),
        Some(_) => return Err(exception!("tojson needs two separators")),
    };
    let style = Style {
        ascii: ascii.is_some_and(|v| v.is_true()),
        sort: sort.is_some_and(|v| v.is_true()),
        indent: indent.as_ref().and_then(Value::as_str),
        comma,
        colon,
    };
    Buffer::build(|out| style.write(out, &value, 0))
}

struct Style<'a> {
    ascii: bool,
    sort: bool,
    indent: Option<&'a str>,
    comma: &'a str,
    colon: &'a str,
}

impl Style<'_> {
    fn write(&self, out: &mut Buffer, value: &Value, level: usize) -> Result<()> {
        if let Some(text) = value.as_str() {
            return self.write_string(out, text);
        }
        if let Some(items) = value.as_list().or(value.as_tuple()) {
            let write = |out: &mut Buffer, item| self.write(out, item, level + 1);
            return self.write_all(out, ["[", "]"], items.iter(), level, write);
        }
        let Some(dict) = value.as_dict() else { return out.push(&scalar(value)?) };
        let mut entries: Vec<_> = dict.iter().collect();
        if self.sort {
            entries = operators::sorted(entries, |entry| entry.0, false)?;
        }
        self.write_all(out, ["{", "}"], entries.into_iter(), level, |out, (key, value)| {
            match key.as_str() {
                Some(key) => self.write_string(out, key)?,
                None => self.write_string(out, &scalar(key)?)?,
            }
            out.push(self.colon)?;
            self.write(out, value, level + 1)
        })
    }

    fn write_all<T>(
        &self,
        out: &mut Buffer,
        [open, close]: [&str; 2],
        items: impl ExactSizeIterator<Item = T>,
        level: usize,
        write: impl Fn(&mut Buffer, T) -> Result<()>,
    ) -> Result<()> {
        let indent = self.indent.filter(|_| items.len() > 0);
        let new_line = |out: &mut Buffer, level| match indent {
            Some(indent) => out.push("\n").and_then(|()| out.repeat(indent, level)),
            None => Ok(()),
        };
        out.push(open)?;
        for (index, item) in items.enumerate() {
            out.push(if index > 0 { self.comma } else { "" })?;
            new_line(out, level + 1)?;
            meter::nested(|| write(out, item))?;
        }
        new_line(out, level)?;
        out.push(close)
    }

    fn write_string(&self, out: &mut Buffer, text: &str) -> Result<()> {
        out.push("\"")?;
        print::write_escaped(out, text, |c| match c {
            '"' | '\\' => Some(format!("\\{c}")),
            ' '..='~' => None,
            '\n' => Some("\\n".into()),
            '\r' => Some("\\r".into()),
            '\t' => Some("\\t".into()),
            '\x08' => Some("\\b".into()),
            '\x0c' => Some("\\f".into()),
            _ if c > '~' && !self.ascii => None,
            _ => Some(c.encode_utf16(&mut [0; 2]).iter().map(|u| format!("\\u{u:04x}")).collect()),
        })?;
        out.push("\"")
    }
}

fn scalar(value: &Value) -> Result<String> {
    Ok(match value {
        Value::None => "null".into(),
        Value::Bool(value) => value.to_string(),
        Value::Int(value) => value.to_string(),
        Value::BigInt(digits) => digits.to_string(),
        Value::Float(value) => {
            print::float(*value).replace("inf", "Infinity").replace("nan", "NaN")
        }
        _ => return Err(value.is_not("something that JSON can hold")),
    })
}
