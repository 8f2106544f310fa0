//! An answer, as the guard and the checks for broken answers read it.

use bytes::Bytes;
use plumbline_config::Checks;
use plumbline_guard::{Channel, Guard, Prompt};

use crate::defect::{Context, Expected, Inspector, Place};
use crate::event::{CallDelta, Delta, Finish};
use crate::json::RequestJson;

/// The input is a request, reasoning, content and the arguments of a call, with a form feed after
/// each. The guard finds the same in any pieces, and a defect begins at a place in its text.
pub fn answer(input: &[u8]) {
    let Ok(text) = str::from_utf8(input) else { return };
    let mut parts = text.split('\x0c');
    let [request, reasoning, content, arguments] = [(); 4].map(|()| parts.next().unwrap_or(""));
    let prompt = Prompt::new(request.to_owned());
    let request = RequestJson::parse(Bytes::copy_from_slice(request.as_bytes()));
    let (expected, checks) = (Expected::new(request.unwrap_or_default()), Checks::default());
    let context =
        Context { expected: &expected, checks: &checks, prompt: &prompt, is_special: &|_| false };

    let guarded = |size| {
        let mut guard = Guard::new(Channel::Content, prompt.clone());
        pieces(content, size).for_each(|piece| guard.push(&piece));
        guard.reach_limit();
        (guard.alarm(), guard.hold_from())
    };
    for size in super::piece_sizes(input) {
        assert_eq!(guarded(size), guarded(usize::MAX));
        let call = |arguments| CallDelta { name: "f".into(), arguments, ..CallDelta::default() };
        let deltas = (pieces(reasoning, size).map(|it| Delta::token(Channel::Reasoning, 0, it)))
            .chain(pieces(content, size).map(|it| Delta::token(Channel::Content, 0, it)))
            .chain(
                pieces(arguments, size)
                    .map(|it| Delta { calls: vec![call(it)], ..Delta::default() }),
            )
            .chain([Delta::finished(Finish::Stop, 0)]);
        let mut inspector = Inspector::default();
        for delta in deltas {
            let from = inspector.read(context, &delta).and_then(|defect| defect.from);
            for place in from.into_iter().chain(inspector.doubts_from(context)) {
                match place {
                    Place::Reasoning(at) => assert!(reasoning.is_char_boundary(at)),
                    Place::Content(at) => assert!(content.is_char_boundary(at)),
                }
            }
        }
    }
}

fn pieces(text: &str, size: usize) -> impl Iterator<Item = String> {
    let chars = Vec::from_iter(text.chars());
    Vec::from_iter(chars.chunks(size).map(String::from_iter)).into_iter()
}
