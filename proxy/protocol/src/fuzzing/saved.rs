//! A file of saved requests or answers.

use crate::saved::{SavedAnswer, SavedRequest, answers_in, answers_in_stream};

/// CRLF changes no answer, and a request that is saved again reads the same.
pub fn saved(input: &[u8]) {
    let Some(text) = str::from_utf8(input).ok().filter(|text| !text.contains('\r')) else { return };
    let texts = |answers: Option<Vec<SavedAnswer>>| {
        answers.map(|all| Vec::from_iter(all.into_iter().map(|it| (it.reasoning, it.content))))
    };
    for read in [answers_in, answers_in_stream] {
        assert_eq!(texts(read(text)), texts(read(&text.replace('\n', "\r\n"))));
    }
    let Ok(request) = SavedRequest::read(text) else { return };
    let body = request.body.to_bytes();
    let row = format!(r#"{{"request": {{"body": {}}}}}"#, str::from_utf8(&body).unwrap());
    assert_eq!(SavedRequest::read(&row).unwrap().body.to_bytes(), body);
    request.parse().into_iter().for_each(|parsed| drop(parsed.text.read()));
}
