//! Has the reference score what one backend wrote for a client's request.

use plumbline_protocol::dialect::DialectTable;
use plumbline_protocol::request::Resume;
use plumbline_request::exchange::{Exchange, force};
use plumbline_request::observer::{Generated, Part};

use crate::context::Audit;
use crate::ejection;
use crate::recheck::{assess_plain, prompt_of, request_of};
use crate::reference::Skip;
use crate::scoring::probe::{self, Answered, PromptUsed};
use crate::scoring::{self, Assessment, Case};

/// A sample of fewer tokens than this says too little, if an agent's turn is all markup and calls.
const FEWEST_TOKENS: usize = 4;
/// How much of such a turn is asked for again, and what that counts as in probes.
const REPEAT_TOKENS: u64 = 128;
const REPEAT_COST: f64 = 2.0;

/// `prompt_tokens` is the first part's prompt, as its `usage` counted it.
pub async fn assess_part(
    audit: &Audit,
    exchange: &Exchange,
    part: &Part,
    is_first: bool,
    prompt_tokens: Option<u64>,
) -> Result<Assessment, Skip> {
    let (model, backend) =
        (audit.generation.model.as_deref().ok_or("no_reference")?, &part.backend);
    if part.is_out_of_context {
        return Err("prompt_differs");
    }
    let mut request = request_of(exchange, backend).await?;
    audit.reference.endpoint().await?;
    if part.is_nudged && backend.profile().sampler.penalties.is_lacking() {
        return Err("steered");
    } else if part.is_nudged {
        backend.dialect().nudge(&mut request);
    }
    let count = prompt_tokens.filter(|_| is_first);
    if exchange.request.info.resume == Resume::ByPrompt {
        if is_first {
            skip(exchange, "first_token", "other_api");
        }
        return assess_plain(
            &audit.reference,
            exchange,
            backend,
            &request,
            count,
            &part.handed,
            &part.answer,
        )
        .await;
    }
    let prompt = &*prompt_of(model, exchange).await?;
    if !prompt.expanded {
        return Err("remote_media");
    }

    let (used, unscored) = (PromptUsed { count, ..PromptUsed::default() }, Generated::default());
    let mut case = Case::new(backend, &request, prompt, used, &part.answer);
    case.handed = &part.handed;
    if is_first {
        let probed = match ejection::pay_for_probes(audit, backend, 1.0) {
            true => case.probe_first_token(model).await,
            false => Err("probe_share"),
        };
        match probed {
            Ok(used) => case.used = used,
            Err(reason) => skip(exchange, "first_token", reason),
        }
    }
    case.is_forced = force::is_forced(exchange, backend).await;
    // Such a server's prompt is wrong at the right length, and we can't know its ids.
    if prompt.media > 0 && backend.dialect().moves_images() && !case.is_forced {
        return Err("prompt_differs");
    }
    // The probe went by the chat route, so the first token is assessed on its own prompt in any case.
    // A rescue went by it too. Any other answer has the same prompt if the counts say so.
    let is_exact = exchange.request.original.is_none()
        || match count.zip(case.used.count) {
            Some((answered, probed)) => answered == probed,
            None => {
                crate::prompts::renders_as_chat(exchange, model)
                    || !part.handed.0.is_empty()
                    || !part.handed.1.is_empty()
            }
        };
    let limit = exchange.plan.max_answer_tokens;
    if !is_exact {
        case.first_token.as_ref().ok_or("other_api")?;
        case.answer = &unscored;
        let assessment = scoring::assess(&audit.reference, model, case, limit).await?;
        return Ok(Assessment { answer: Err("other_api"), ..assessment });
    }

    // Where a parser has left too little of what the model wrote, the backend writes it again and
    // names the tokens.
    let is_parsed = !part.answer.calls.is_empty() || !part.answer.reasoning.is_empty();
    let may_repeat = is_first
        && is_parsed
        && part.answer.ids.is_none()
        && backend.dialect().names_tokens()
        && !exchange.request.info.has_side_effects;
    let repeat = async || {
        let is_paid = may_repeat && ejection::pay_for_probes(audit, backend, REPEAT_COST);
        is_paid.then(|| probe::answer(backend, &request, REPEAT_TOKENS))?.await.ok()
    };
    let assess_repeat = async |Answered { answer, used, .. }, first_token| {
        let mut case = Case::new(backend, &request, prompt, used, &answer);
        case.first_token = first_token;
        scoring::assess(&audit.reference, model, case, limit).await
    };
    let first_token = case.first_token.clone();
    if may_repeat
        && !case.is_readable(model).await
        && let Some(repeated) = repeat().await
    {
        return assess_repeat(repeated, first_token).await;
    }
    let assessed = scoring::assess(&audit.reference, model, case, limit).await;
    let says_little = match &assessed {
        Ok(assessment) => assessment.weighed() < FEWEST_TOKENS && assessment.score() == 0.0,
        Err(skip) => *skip == "parsed",
    };
    match says_little {
        true if let Some(repeated) = repeat().await => assess_repeat(repeated, first_token).await,
        _ => assessed,
    }
}

pub fn skip(exchange: &Exchange, check: &str, reason: &str) {
    exchange.metrics().shadow_skipped.count([check, reason]);
    tracing::debug!(
        request_id = exchange.id,
        trace_id = exchange.trace_id(),
        check,
        reason,
        "the shadow skipped a check"
    );
}
