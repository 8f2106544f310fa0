//! Makes a baseline of a trusted server's answers.

use futures_util::future::join_all;
use plumbline_fleet::backend::Backend;
use plumbline_protocol::json::RequestJson;

use super::{Question, long};
use crate::baseline::asking::{NoAnswer, ask};
use crate::baseline::{Baseline, FEWEST_QUESTIONS, Recorded};
use crate::context::Audit;

/// Asks each question three times: twice in company and once alone, which a server computes in other ways.
pub async fn record(audit: &Audit, backend: &Backend) -> Result<Baseline, String> {
    let model = audit.generation.name_at(backend);
    let first = async |Question { name, request }| {
        let (answer, prompt) = ask(backend, &request).await.map_err(|why| (name, why))?;
        let request = serde_json::from_slice(&request.to_bytes()).unwrap_or_default();
        Ok(Recorded { name: name.to_owned(), request, answers: vec![answer], prompt })
    };
    tracing::info!("recording: round 1 of 3");
    let (short, long) = tokio::join!(
        join_all(super::questions(&model).into_iter().map(first)),
        long::ask(audit, &model, first)
    );
    let (mut questions, mut refusal) = (Vec::new(), String::new());
    for asked in short.into_iter().chain(long) {
        match asked {
            Ok(recorded) => questions.push(recorded),
            Err((_, NoAnswer::Nan)) => {
                return Err("the server's logprobs are NaN, so it makes no baseline".into());
            }
            Err((name, NoAnswer::Refused(why))) if refusal.is_empty() => {
                refusal = format!("`{name}` got {why}")
            }
            Err(_) => {}
        }
    }
    if questions.len() < FEWEST_QUESTIONS {
        return Err(format!("the server answered too few questions for a baseline: {refusal}"));
    }
    let repeat = async |recorded: &mut Recorded| {
        let again = ask(backend, &RequestJson::from_value(&recorded.request)).await;
        recorded.answers.extend(again.ok().map(|(answer, _)| answer));
    };
    tracing::info!("recording: round 2 of 3");
    for recorded in &mut questions {
        repeat(recorded).await;
    }
    tracing::info!("recording: round 3 of 3");
    join_all(questions.iter_mut().rev().map(repeat)).await;

    Ok(Baseline::new(backend.profile().engine.clone(), model, questions))
}
