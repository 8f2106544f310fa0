//! What a backend is and what it honours, learnt by asking each time it comes up.
//!
//! Version numbers don't tell: releases that lack a feature ignore its field without a word.

mod continuing;
mod prober;
mod prompts;
mod recognise;
mod routes;
mod sampler;
mod version;

use plumbline_canonicalizer::Prompt;
use plumbline_config::{CanonicalizeMode, Mode};

use crate::backend::Backend;
use crate::generation::Generation;
use crate::profile::Profile;
use crate::prompt_match::Reported;
use crate::protection;
use prober::Prober;

/// Gives a backend the profile that can be had without generating anything. What is known of a
/// server of the same kind stays until a probe shows otherwise.
pub async fn identify(backend: &Backend) -> Profile {
    let mut profile = recognise::recognise(backend).await;
    // Further questions are put in its dialect.
    backend.set_profile(profile.clone());
    profile.engine = version::engine(backend).await;
    backend.set_profile(profile.clone());
    profile
}

/// What probing found, apart from the profile.
pub struct Probed {
    /// False if a probe went unanswered, so that they are worth repeating.
    pub is_complete: bool,
    /// One of our prompts, and what the backend made of it, if that is another.
    pub mismatch: Option<(Prompt, Reported)>,
}

/// Brings the backend's profile up to date. One request is open at a time, since some servers have
/// one slot, and a batch can change a greedy answer.
pub async fn learn(generation: &Generation, backend: &Backend) -> Probed {
    let mut profile = identify(backend).await;
    if generation.config.mode == Mode::Bypass {
        return Probed { is_complete: true, mismatch: None };
    }
    let (prober, model) =
        (&Prober::new(backend, generation.name_at(backend)), generation.model.as_deref());
    // Each finding is put to use at once, and those that requests wait for come first.
    let publish = |profile: &Profile| backend.set_profile(profile.clone());
    prompts::probe_tokenizer(model, prober, &mut profile).await;
    publish(&profile);
    let mismatch = prompts::probe(model, prober, &mut profile).await;
    publish(&profile);
    backend.forget_refusals();
    if profile.answers_probes {
        continuing::probe(model, prober, &mut profile).await;
        publish(&profile);
        sampler::probe(model, prober, &mut profile).await;
        routes::probe(prober, &mut profile).await;
        publish(&profile);
    }
    let is_enforced = generation.config.canonicalize.mode == CanonicalizeMode::Enforce;
    if is_enforced && prober.is_complete() && !profile.takes_ids {
        let why = protection::why_no_ids(backend);
        tracing::warn!(backend = backend.name(), "prompts can't be enforced: {why}");
    }
    Probed { is_complete: prober.is_complete(), mismatch }
}
