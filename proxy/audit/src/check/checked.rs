//! One request of a check, put through every stage.

use plumbline_canonicalizer::Prompt;
use plumbline_fleet::model::Model;
use plumbline_fleet::prompt_match::{PromptMatch, Reported};
use plumbline_protocol::json::RequestJson;
use plumbline_request::observer::Generated;
use plumbline_verdict::Vocabulary;
use plumbline_verdict::report::{AnswerToken, Checked};

use super::CheckContext;
use super::prompt::{self, Observed};
use crate::exam::Question;
use crate::reference::Skip;
use crate::scoring::{self, Assessment, Case, ScoredAnswer, probe};

pub struct CheckedRequest {
    pub name: &'static str,
    pub request: RequestJson,
    pub max_tokens: u64,
    pub prompt: Prompt,
    pub observed: Option<Observed>,
    pub answer: Generated,
    pub assessment: Result<Assessment, Skip>,
    first_token_skipped: Option<Skip>,
}

impl CheckedRequest {
    /// The error is a note on why it couldn't be run, unless it doesn't apply to this model.
    pub async fn run(
        context: CheckContext<'_>,
        question: Question,
        max_tokens: u64,
    ) -> Result<Self, Option<String>> {
        let CheckContext { audit, model, backend } = context;
        let needs_images = question.needs_images();
        let Question { name, request } = question;
        let prompt = match scoring::prompt_of(model, &request).await {
            Ok(prompt) if !needs_images || !prompt.placeholders.is_empty() => prompt,
            Err(error) if !needs_images => {
                return Err(Some(format!("`{name}` has no canonical prompt: {error}")));
            }
            _ => return Err(None),
        };
        let refusal = |why| Some(format!("`{name}` was not answered: {why}"));
        let mut answered =
            probe::listed_answer(backend, &request, max_tokens).await.map_err(refusal)?;
        let observed = prompt::observe(context, &request, &prompt, &answered.used).await;
        if let Some(Observed { reported: Reported::Ids(ids), .. }) = &observed {
            answered.used.ids = Some(ids.clone());
        }
        let mut case = Case::of_question(backend, &request, &prompt, &answered);
        let first_token_skipped = case.probe_first_token(model).await.err();
        let assessment =
            scoring::assess(&audit.reference, model, case, audit.config().shadow.max_answer_tokens)
                .await;
        Ok(Self {
            name,
            request,
            max_tokens,
            prompt,
            observed,
            answer: answered.answer,
            assessment,
            first_token_skipped,
        })
    }

    pub fn scored_answer(&self) -> Option<&ScoredAnswer> {
        self.assessment.as_ref().ok()?.answer.as_ref().ok()
    }

    pub fn logprob_score(&self) -> f64 {
        self.assessment.as_ref().map_or(0.0, Assessment::logprob_score)
    }

    pub fn answer_score(&self) -> f64 {
        self.scored_answer().map_or(0.0, |answer| {
            if answer.evidence.impossible.is_some() { 1.0 } else { answer.evidence.score }
        })
    }

    pub fn first_token_error(&self) -> Option<f64> {
        Some(self.assessment.as_ref().ok()?.first_token.as_ref()?.divergence.noise())
    }

    /// At each position where the backend listed logprobs. Else, a gap shows about half an error.
    pub fn errors(&self) -> Vec<f64> {
        match &self.assessment {
            Ok(assessment) if !assessment.logprobs.backend.is_empty() => {
                assessment.logprobs.backend.clone()
            }
            _ => {
                let tokens =
                    self.scored_answer().into_iter().flat_map(|answer| &answer.evidence.tokens);
                let gaps = tokens.map(|token| 2.0 * token.shortfall).filter(|&gap| gap > 0.0);
                gaps.chain(self.first_token_error()).collect()
            }
        }
    }

    /// The largest error in logits that it shows.
    pub fn noise(&self) -> Option<f64> {
        let tokens = self.scored_answer().into_iter().flat_map(|answer| &answer.evidence.tokens);
        let listed = self.assessment.iter().flat_map(|it| it.logprobs.backend.iter().copied());
        tokens
            .map(|token| token.shortfall)
            .chain(self.first_token_error())
            .chain(listed)
            .reduce(f64::max)
    }

    /// Worded without the request's name, so that the same note on several is given once.
    pub fn notes(&self) -> Vec<String> {
        let matching =
            self.observed.as_ref().map(|observed| (observed.matching, observed.reported.means()));
        let prompt = match matching {
            None if self.prompt.token_ids.is_empty() => {
                Some("The model has no canonical prompt, so the backend's own was scored.")
            }
            None => Some("The backend tells nothing of its prompt, so prompts were not compared."),
            Some((None, _)) => Some(
                "The backend's prompt is not the one that vLLM writes in this model's format. Servers differ in that, so it is not counted as a fault.",
            ),
            Some((Some(PromptMatch::Split), _)) => Some(
                "The backend splits the same prompt text into other tokens, as transformers 5 does for some tokenizers. That is no fault.",
            ),
            Some((Some(PromptMatch::Same), "count")) => Some(
                "The backend tells only its prompt's length, and a wrong prompt can have the right one.",
            ),
            Some(_) => None,
        };
        let first_token = self.first_token_skipped.map(|reason| match reason {
            "logprobs_off" => "First tokens were not compared: asking trtllm-serve for logprobs can crash it under speculative decoding. Without that, pass --logprobs.".to_owned(),
            reason => format!("A first token could not be compared ({reason})."),
        });
        let unassessed = self.assessment.as_ref().map_or_else(
            |&reason| Some(reason),
            |assessment| assessment.answer.as_ref().err().copied(),
        );
        let answer = unassessed
            .filter(|&reason| reason != "nan")
            .map(|reason| format!("An answer could not be scored ({reason})."));
        let own_loop = (self.loops() && self.scored_answer().is_some() && self.answer_score().max(self.logprob_score()) == 0.0)
            .then(|| "An answer repeats itself, and the reference would have written the same: that is the model's doing.".to_owned());
        [prompt.map(str::to_owned), first_token, answer, own_loop].into_iter().flatten().collect()
    }

    pub fn loops(&self) -> bool {
        crate::exam::is_degenerate(&self.answer, &self.prompt.text)
    }

    pub fn to_report(&self, model: &Model) -> Checked {
        let mut checked = Checked::default();
        checked.name = self.name.to_owned();
        checked.prompt = self.prompt.text.clone();
        checked.answer = [self.answer.reasoning.as_str(), &self.answer.content].concat();
        checked.score = self.assessment.as_ref().ok().map(Assessment::score);
        checked.first_token_error = self.first_token_error();
        let Some(answer) = self.scored_answer() else { return checked };
        // A character that spans tokens is shown on the last of them.
        let mut unfinished = Vec::new();
        for (position, evidence) in answer.positions.iter().zip(&answer.evidence.tokens) {
            unfinished.extend(model.spelling(position.token.id));
            let whole = match str::from_utf8(&unfinished) {
                Err(error) if error.error_len().is_none() => error.valid_up_to(),
                _ => unfinished.len(),
            };
            checked.tokens.push(AnswerToken {
                text: String::from_utf8_lossy(unfinished.drain(..whole).as_slice()).into_owned(),
                expected: String::from_utf8_lossy(model.spelling(evidence.expected)).into_owned(),
                gap: evidence.gap.abs(),
                shortfall: evidence.shortfall,
            });
        }
        checked
    }
}
