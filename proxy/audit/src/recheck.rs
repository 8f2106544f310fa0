//! A client's request as the reference sees it, and the same request tried on a peer.

use std::borrow::Cow;

use plumbline_canonicalizer::Prompt;
use plumbline_fleet::backend::Backend;
use plumbline_fleet::model::Model;
use plumbline_protocol::json::RequestJson;
use plumbline_protocol::request::{GRAMMARS, Resume};
use plumbline_request::exchange::{Exchange, force};
use plumbline_request::observer::Generated;

use crate::reference::{Reference, Skip};
use crate::scoring::probe::Answered;
use crate::scoring::{self, Assessment, Case, plain, probe};

/// These change which tokens are possible, the first included, in ways that we don't model.
const STEERING: [&str; 5] =
    ["logit_bias", "ignore_eos", "allowed_token_ids", "bad_words", "use_beam_search"];
/// How much of an answer a peer is asked for, to see whether it comes out clean.
const REPLAY_TOKENS: u64 = 512;

/// Has `peer` answer an exchange's request, and scores that answer.
pub async fn assess_on_peer(
    reference: &Reference,
    exchange: &Exchange,
    peer: &Backend,
) -> Result<Assessment, Skip> {
    let model = exchange.generation.model.as_ref().ok_or("no_reference")?;
    let request = request_of(exchange, peer).await?;
    if exchange.request.info.resume == Resume::ByPrompt {
        let Answered { mut answer, used, .. } =
            probe::completion(peer, &request, REPLAY_TOKENS).await.map_err(|_| "probe_failed")?;
        answer.ids = None;
        return assess_plain(
            reference,
            exchange,
            peer,
            &request,
            used.count,
            &Default::default(),
            &answer,
        )
        .await;
    }
    let prompt = &*prompt_of(model, exchange).await?;
    let Answered { mut answer, used, .. } =
        probe::answer(peer, &request, REPLAY_TOKENS).await.map_err(|_| "probe_failed")?;
    // Our way of reading a text can mislead, and the peer's text has to pass it too.
    answer.ids.take_if(|_| answer.calls.is_empty());
    let is_forced = force::is_forced(exchange, peer).await;
    let mut case = Case::new(peer, &request, prompt, used, &answer);
    case.is_forced = is_forced;
    let _ = case.probe_first_token(model).await;
    scoring::assess(reference, model, case, exchange.plan.max_answer_tokens).await
}

/// Scores the answer to a plain completion, whose prompt the backend counted as `count` tokens.
pub async fn assess_plain(
    reference: &Reference,
    exchange: &Exchange,
    backend: &Backend,
    request: &RequestJson,
    count: Option<u64>,
    handed: &(String, String),
    answer: &Generated,
) -> Result<Assessment, Skip> {
    let model = exchange.generation.model.as_ref().ok_or("no_reference")?;
    let (prompt, used) = plain::prompt(model, backend, request, count).await?;
    let mut case = Case::new(backend, request, &prompt, used, answer);
    (case.is_forced, case.handed) = (true, handed);
    scoring::assess(reference, model, case, exchange.plan.max_answer_tokens).await
}

pub async fn prompt_of<'a>(model: &Model, exchange: &'a Exchange) -> Result<Cow<'a, Prompt>, Skip> {
    let prompt = match model.unknown_format {
        Some(_) => scoring::prompt_of(model, &exchange.request.chat).await.ok().map(Cow::Owned),
        None => exchange.prompt().await.map(Cow::Borrowed),
    };
    prompt.ok_or("render_failed")
}

/// The request as `backend` gets it, if it is of a kind that the reference can score.
pub async fn request_of(exchange: &Exchange, backend: &Backend) -> Result<RequestJson, Skip> {
    let info = &exchange.request.info;
    let reasons = [
        (info.media > info.images, "media"),
        (GRAMMARS.iter().any(|field| exchange.request.chat.uses(field)), "constrained"),
        (STEERING.iter().any(|field| exchange.request.chat.uses(field)), "steered"),
    ];
    let obstacle = match info.resume {
        Resume::ByPrompt => exchange.names_other_model().then_some("other_model"),
        // The backend's own ids will do.
        Resume::AsChat if info.media == 0 => {
            exchange.obstacle().filter(|&it| it != "unknown_format")
        }
        Resume::AsChat | Resume::Never => exchange.obstacle(),
    };
    match obstacle.or(reasons.into_iter().find_map(|(applies, reason)| applies.then_some(reason))) {
        Some(reason) => Err(reason),
        None => exchange.request_for(backend).await.map_err(|_| "cannot_move"),
    }
}
