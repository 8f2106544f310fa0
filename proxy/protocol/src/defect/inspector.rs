//! Reads one choice of an answer, and says what is broken in it.

use plumbline_config::OnBroken;

use super::DefectKind::{
    self, Empty, Format, Gibberish, InventedTurns, LostCall, Markup, RepeatedTurns, ToolCall,
};
use super::passage::Passage;
use super::{Context, Defect, Place, calls, expected, history, lost_call};
use crate::event::{CallDelta, Delta, Finish};

/// A longer answer is checked no further.
const MAX_BYTES: usize = 8 << 20;
const MAX_CALLS: usize = 4096;

#[derive(Default)]
pub struct Inspector {
    reasoning: Passage,
    content: Passage,
    calls: Vec<CallDelta>,
    bytes: usize,
    /// It has a part that we can't judge, such as a refusal, or has had its finding.
    is_closed: bool,
}

impl Inspector {
    /// Reads a delta. A defect is given once: at the finish, or sooner if more can't change it.
    pub fn read(&mut self, context: Context<'_>, delta: &Delta) -> Option<Defect> {
        let size = delta.calls.iter().map(CallDelta::size).sum::<usize>();
        self.bytes += delta.reasoning.len() + delta.content.len() + size;
        self.is_closed |= self.bytes > MAX_BYTES || self.calls.len() > MAX_CALLS;
        self.is_closed |= delta.extras.has_content();
        if self.is_closed {
            return None;
        }
        delta.calls.iter().for_each(|piece| piece.add_to(&mut self.calls));
        self.push(context, &delta.reasoning, &delta.content);
        let handling = |defect: &Defect| defect.kind.handling(context.checks);
        let is_on = |defect: &Defect| handling(defect) != OnBroken::Off;
        let found = self.gibberish(context).filter(is_on).or_else(|| match delta.finish? {
            Finish::Abort | Finish::Repetition => None,
            _ => {
                let all = self.at_finish(context, delta).into_iter();
                all.filter(is_on).min_by_key(|defect| handling(defect) != OnBroken::Retry)
            }
        });
        self.is_closed = found.is_some() || delta.finish.is_some();
        found
    }

    /// Adds what came before a continuation. The client has it, so only the whole is judged.
    pub fn recall(
        &mut self,
        context: Context<'_>,
        reasoning: &str,
        content: &str,
        calls: &[CallDelta],
    ) {
        self.push(context, reasoning, content);
        self.calls = calls.to_vec();
        self.reasoning.accept();
        self.content.accept();
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// For an answer with a part that we can't read.
    pub fn close(&mut self) {
        self.is_closed = true;
    }

    pub fn has_calls(&self) -> bool {
        !self.calls.is_empty()
    }

    /// How far the text has come.
    pub fn place(&self) -> Place {
        match self.content.text.len() {
            0 => Place::Reasoning(self.reasoning.text.len()),
            length => Place::Content(length),
        }
    }

    /// From where the text may yet turn out broken, in a way that a second answer is asked for.
    pub fn doubts_from(&self, context: Context<'_>) -> Option<Place> {
        let (expected, reasoning, content) = (context.expected, &self.reasoning, &self.content);
        let earliest = |doubts: &[(DefectKind, Option<usize>)]| {
            let retries = |kind: DefectKind| kind.handling(context.checks) == OnBroken::Retry;
            doubts.iter().filter_map(|&(kind, from)| from.filter(|_| retries(kind))).min()
        };
        if self.is_closed {
            return None;
        }
        if content.is_blank() {
            let may_lose_call = expected.has_tools() && !self.has_calls();
            let call = || reasoning.call_markup.or(reasoning.pending_marker());
            let doubts = [
                (LostCall, may_lose_call.then(call).flatten()),
                (Gibberish, reasoning.may_be_garbled_from()),
            ];
            return earliest(&doubts).map(Place::Reasoning);
        }
        let may_be_call = lost_call::may_be_bare(expected, &content.text);
        let is_no_json = expected.format().is_some() && !expected::Format::may_open(&content.text);
        let doubts = [
            (LostCall, content.call_markup.or(may_be_call.then_some(0))),
            (Markup, content.markup.or(content.call_markup).or(content.pending_marker())),
            (Format, is_no_json.then_some(0)),
            (Gibberish, content.may_be_garbled_from()),
        ];
        earliest(&doubts).map(Place::Content)
    }

    fn push(&mut self, context: Context<'_>, reasoning: &str, content: &str) {
        if !reasoning.is_empty() {
            self.reasoning.push(reasoning);
            if context.expected.has_tools() {
                self.reasoning.scan(context, false);
            }
        }
        if !content.is_empty() {
            self.content.push(content);
            self.content.scan(context, !self.reasoning.is_blank());
        }
    }

    fn gibberish(&self, context: Context<'_>) -> Option<Defect> {
        let (found, place): (_, fn(_) -> _) = match self.reasoning.garbled(context) {
            Some(found) => (found, Place::Reasoning),
            None => (self.content.garbled(context)?, Place::Content),
        };
        let defect = Gibberish.because(found.detail).at(place(found.onset));
        Some(Defect { unnoticed: found.unnoticed, ..defect })
    }

    fn at_finish(&self, context: Context<'_>, last: &Delta) -> Vec<Defect> {
        let (expected, content) = (context.expected, &self.content);
        let is_cut = last.finish == Some(Finish::Length);
        let is_text = self.calls.is_empty() && !is_cut;
        let lost = is_text.then(|| lost_call::find(expected, &self.reasoning, content)).flatten();
        let mut found =
            Vec::from_iter(lost.map(|from| LostCall.because("a call is left as text").at(from)));
        // At the limit a call's markup is all that a parser could make of half a call.
        let call_markup = content.call_markup.filter(|_| !is_cut && expected.has_tools());
        if let Some(from) = content.markup.into_iter().chain(call_markup).min() {
            let defect = Markup.because("a control token stands in the text");
            found.push(defect.at(Place::Content(from)));
        }
        if expected.has_tools() {
            found.extend(calls::defects(context, &self.calls, is_cut));
        }
        if is_text {
            found.extend(self.defect_without_calls(context, last));
        }
        if let [call] = &self.calls[..]
            && history::repeats(expected.request(), call)
        {
            found.push(RepeatedTurns.because("the last turns made this call, with one result"));
        }
        let invents = |[user, assistant]: [&str; 2]| {
            let next_turn = memchr::memmem::find(content.text.as_bytes(), user.as_bytes());
            next_turn.is_some_and(|at| content.text[at..].contains(assistant))
                && !context.prompt.contains(user.trim())
        };
        if [["\nUser:", "\nAssistant:"], ["\nuser\n", "\nassistant\n"]].into_iter().any(invents) {
            found.push(InventedTurns.because("the answer goes on as a dialogue"));
        }
        found
    }

    fn defect_without_calls(&self, context: Context<'_>, last: &Delta) -> Option<Defect> {
        let request = context.expected.request();
        if last.claims_calls {
            return Some(ToolCall.because("the finish tells of a call, and there is none"));
        }
        if self.content.is_blank() {
            // Not every server says whether a stop string was met.
            let may_stop = request.uses("stop") || request.uses("stop_sequences");
            let is_healthy = may_stop || history::may_be_silent(request);
            return (!is_healthy).then(|| Empty.because("there is no content and no call"));
        }
        let detail = context.expected.format()?.fault_in(&self.content.text)?;
        let is_explained = last.stop_string.is_some() || history::is_prefilled(request);
        (!is_explained).then(|| Format.because(detail).at(Place::Content(0)))
    }
}
