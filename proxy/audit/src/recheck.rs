//! A client's request as the reference sees it, and the same request tried on a peer.

use plumbline_fleet::backend::Backend;
use plumbline_protocol::json::RequestJson;
use plumbline_protocol::request::Resume;
use plumbline_request::exchange::{Exchange, force};
use plumbline_request::observer::Generated;

use crate::reference::{Reference, Skip};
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
        let (mut answer, used) =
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
    let prompt = exchange.prompt().await.ok_or("render_failed")?;
    let (mut answer, used) =
        probe::answer(peer, &request, REPLAY_TOKENS).await.map_err(|_| "probe_failed")?;
    // Our way of reading a text can mislead, and the peer's answer has to pass it too.
    answer.ids = None;
    let is_forced = force::is_forced(exchange, peer).await;
    let mut case = Case { is_forced, ..Case::new(peer, &request, prompt, used, &answer) };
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
    let case =
        Case { is_forced: true, handed, ..Case::new(backend, request, &prompt, used, answer) };
    scoring::assess(reference, model, case, exchange.plan.max_answer_tokens).await
}

/// The request as `backend` gets it, if it is of a kind that the reference can score.
pub async fn request_of(exchange: &Exchange, backend: &Backend) -> Result<RequestJson, Skip> {
    let info = &exchange.request.info;
    let reasons = [
        (info.media > info.images, "media"),
        (info.constrained, "constrained"),
        (STEERING.iter().any(|field| exchange.request.chat.uses(field)), "steered"),
    ];
    let obstacle = match info.resume {
        Resume::ByPrompt => exchange.names_other_model().then_some("other_model"),
        Resume::AsChat | Resume::Never => exchange.obstacle(),
    };
    match obstacle.or(reasons.into_iter().find_map(|(applies, reason)| applies.then_some(reason))) {
        Some(reason) => Err(reason),
        None => exchange.request_for(backend).await.map_err(|_| "cannot_move"),
    }
}
