//! The experts that vLLM chose, which it returns under `--enable-return-routed-experts`.

use base64::Engine;
use plumbline_verdict::protocol::RoutedExperts;
use serde_json::Value;

/// Only the last choices are followed. Earlier ties hardly reach the answer.
const MAX_CHOICES: usize = 1 << 20;

/// They come as a NumPy file of `[tokens, layers, top_k]`, up to the last token but one.
pub fn of(response: &Value) -> Option<RoutedExperts> {
    let encoded = response["choices"][0]["routed_experts"].as_str()?;
    let file = base64::prelude::BASE64_STANDARD.decode(encoded).ok()?;
    let (length, rest) = file.strip_prefix(b"\x93NUMPY\x01\x00")?.split_first_chunk()?;
    let (header, data) = rest.split_at_checked(u16::from_le_bytes(*length).into())?;
    let header = str::from_utf8(header).ok().filter(|it| it.contains("'fortran_order': False"))?;
    let (_, width) =
        [("'|u1'", 1), ("'<u2'", 2), ("'<i4'", 4)].into_iter().find(|it| header.contains(it.0))?;
    let shape = header.split_once("'shape': (")?.1.split_once(')')?.0.split(',');
    let shape: Vec<usize> = shape.map(|size| size.trim().parse().ok()).collect::<Option<_>>()?;
    let &[tokens, layers, top_k] = &shape[..] else { return None };

    let row = layers.checked_mul(top_k)?;
    let kept = MAX_CHOICES.checked_div(row).filter(|&rows| rows > 0)?.min(tokens);
    if tokens.checked_mul(row * width)? != data.len() {
        return None;
    }
    let end = usize::try_from(response["usage"]["total_tokens"].as_u64()?).ok()?.checked_sub(1)?;
    let expert = |bytes: &[u8]| u16::from_le_bytes([bytes[0], bytes.get(1).copied().unwrap_or(0)]);
    let experts = data[(tokens - kept) * row * width..].chunks_exact(width).map(expert).collect();
    Some(RoutedExperts { start: end.checked_sub(kept)?, layers, top_k, experts })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn numpys_files_are_read_and_a_cut_one_is_not() {
        // base64 of numpy.save on arange(250, 262).reshape(3, 2, 2), as uint16 and as int32.
        for encoded in [
            "k05VTVBZAQB2AHsnZGVzY3InOiAnPHUyJywgJ2ZvcnRyYW5fb3JkZXInOiBGYWxzZSwgJ3NoYXBlJzog\
             KDMsIDIsIDIpLCB9ICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAg\
             ICAgICAgIAr6APsA/AD9AP4A/wAAAQEBAgEDAQQBBQE=",
            "k05VTVBZAQB2AHsnZGVzY3InOiAnPGk0JywgJ2ZvcnRyYW5fb3JkZXInOiBGYWxzZSwgJ3NoYXBlJzog\
             KDMsIDIsIDIpLCB9ICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAg\
             ICAgICAgIAr6AAAA+wAAAPwAAAD9AAAA/gAAAP8AAAAAAQAAAQEAAAIBAAADAQAABAEAAAUBAAA=",
        ] {
            let read = |encoded: &str| {
                of(&json!({"choices": [{"routed_experts": encoded}], "usage": {"total_tokens": 9}}))
            };
            let expected =
                RoutedExperts { start: 5, layers: 2, top_k: 2, experts: (250..262).collect() };
            assert_eq!(read(encoded), Some(expected));
            assert!((0..encoded.len()).all(|end| read(&encoded[..end]).is_none()));
        }
    }
}
