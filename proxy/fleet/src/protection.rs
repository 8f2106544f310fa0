//! What protects one backend's answers, what doesn't, and what would turn that on.

use plumbline_config::{CanonicalizeMode, Dialect, Mode};
use plumbline_protocol::dialect::{DialectTable, ReasoningPrefill, Support};
use plumbline_protocol::json::RequestJson;
use plumbline_verdict::report::Protection;

use crate::backend::{Backend, Change};
use crate::generation::Generation;
use crate::profile::ParserStart;
use crate::tokenize;

const NO_MODEL: &str = "Plumbline has no model: give it `--model`";
const NO_KEY: &str = "the server refuses probes: set its `probe_key`";

/// Each gives how it works, or why it doesn't.
type Finding = Result<String, String>;

/// Empty until the backend has been seen. `unscored` says why no sample can be scored.
pub fn all(
    generation: &Generation,
    backend: &Backend,
    unscored: Option<String>,
) -> Vec<Protection> {
    if backend.profile().engine.is_empty() {
        return Vec::new();
    }
    let (mode, profile) = (generation.config.mode, backend.profile());
    let acts = |finding: Finding| match mode {
        Mode::Guard => finding,
        _ => Err("only `mode = \"guard\"` changes requests and answers".into()),
    };
    let compares = |finding: Finding| match &generation.model {
        _ if mode == Mode::Bypass => Err("`mode = \"bypass\"` only relays".into()),
        None => Err(NO_MODEL.into()),
        Some(model) => model.unknown_format.clone().map_or(finding, Err),
    };
    let scores = |finding: Finding| {
        let finding = unscored.clone().map_or(finding, Err);
        // The backend's own ids do for a prompt that has no canonical form.
        let shows_ids = generation.model.is_some() && tokenize::reads_back(backend, false);
        if shows_ids && mode != Mode::Bypass { finding } else { compares(finding) }
    };
    let findings = [
        ("enforce", acts(compares(enforce(generation, backend)))),
        ("continue_text", acts(continue_text(generation, backend))),
        ("continue_reasoning", acts(continue_reasoning(generation, backend))),
        ("steer", acts(steer(generation, backend))),
        ("prompt_check", compares(prompt_check(generation, backend))),
        ("first_token_check", scores(first_token_check(backend))),
        ("answer_check", scores(Ok("sampled answers are scored".into()))),
        (
            "other_apis",
            match &profile.missing_routes[..] {
                [] => Ok("no text route was found missing".into()),
                missing => Err(format!(
                    "it lacks {}, and takes only rescues of those, by chat",
                    missing.join(" and ")
                )),
            },
        ),
    ];
    let protection = |(name, finding): (&'static str, Finding)| Protection {
        name,
        on: finding.is_ok(),
        why: finding.unwrap_or_else(|why| why),
    };
    findings.into_iter().map(protection).collect()
}

pub fn why_no_ids(backend: &Backend) -> &'static str {
    match backend.dialect() {
        _ if backend.profile().needs_key => NO_KEY,
        Dialect::Vllm => {
            "the server ignores token ids: start it with `--enable-prompt-token-ids`, or upgrade a release up to 0.23"
        }
        dialect if dialect.force_ids(&mut RequestJson::default(), &[]) => {
            "a probe's token ids were not used"
        }
        _ => "this server's chat route takes no token ids",
    }
}

fn enforce(generation: &Generation, backend: &Backend) -> Finding {
    let how = match generation.config.canonicalize.mode {
        _ if !backend.profile().takes_ids => return Err(why_no_ids(backend).into()),
        CanonicalizeMode::Enforce => "every chat prompt is sent as ids",
        CanonicalizeMode::Auto => "ids are sent where the server has a known fault",
        _ => return Err("set `canonicalize.mode` to `auto` or `enforce`".into()),
    };
    let but = if backend.refuses_some(Change::Ids) {
        ", but for requests in which it refused them"
    } else {
        ""
    };
    Ok(format!("{how}{but}"))
}

/// Whether it can be handed an answer as ids, of our own making or of its.
fn takes_answers_as_ids(generation: &Generation, backend: &Backend) -> bool {
    let (profile, mode) = (backend.profile(), generation.config.canonicalize.mode);
    let has_prompt = tokenize::reads_back(backend, false)
        || (generation.model.is_some()
            && (profile.template_agrees || mode == CanonicalizeMode::Enforce));
    let is_parsed = profile.parser_after_ids != ParserStart::Swallows;
    profile.takes_ids && has_prompt && is_parsed && mode != CanonicalizeMode::Off
}

fn continue_text(generation: &Generation, backend: &Backend) -> Finding {
    let profile = backend.profile();
    let takes_prefill =
        profile.takes_prefill && profile.parser_after_prefill != ParserStart::Swallows;
    match (takes_answers_as_ids(generation, backend), takes_prefill) {
        (true, true) => Ok("by ids or by an open message".into()),
        (true, false) => Ok("by ids".into()),
        (false, true) => Ok("by an open message".into()),
        (false, false) => Err(format!(
            "it continues no open message, and {}",
            why_not_by_ids(generation, backend)
        )),
    }
}

fn continue_reasoning(generation: &Generation, backend: &Backend) -> Finding {
    let profile = backend.profile();
    if profile.takes_prefill && backend.dialect().reasoning_prefill() == ReasoningPrefill::OwnField
    {
        return Ok("by an open message".into());
    }
    let Some(tags) = profile.think_tags else {
        return Err("the model has no tags for thoughts that Plumbline knows".into());
    };
    let is_parsed =
        |start| start == ParserStart::Follows || (start == ParserStart::Fixed && tags.are_text);
    if takes_answers_as_ids(generation, backend) && is_parsed(profile.parser_after_ids) {
        return Ok("by ids".into());
    }
    let why = match takes_answers_as_ids(generation, backend) {
        true => "its reasoning parser doesn't follow them",
        false => why_not_by_ids(generation, backend),
    };
    Err(format!("most templates need ids for that, and {why}"))
}

fn why_not_by_ids(generation: &Generation, backend: &Backend) -> &'static str {
    let profile = backend.profile();
    let could_take_ours = backend.dialect() == Dialect::Trtllm && generation.model.is_none();
    match generation.config.canonicalize.mode {
        _ if could_take_ours => NO_MODEL,
        _ if !profile.takes_ids => why_no_ids(backend),
        CanonicalizeMode::Off => "`canonicalize.mode` is `off`",
        _ if profile.parser_after_ids == ParserStart::Swallows => {
            "its parser drops what follows ids"
        }
        _ => "its template isn't the model's: give it as `model.template`",
    }
}

fn steer(generation: &Generation, backend: &Backend) -> Finding {
    match backend.profile().sampler.penalties {
        _ if !generation.config.guard.nudge => Err("`guard.nudge` is off".into()),
        _ if backend.dialect() == Dialect::Edgellm => Err("the server has no penalties".into()),
        Support::Ignored => Ok("by banning a token, since it ignores penalties".into()),
        Support::Refused => Ok("by banning a token, since it refuses penalties".into()),
        Support::Honoured | Support::Unknown => Ok("by a penalty".into()),
    }
}

fn prompt_check(generation: &Generation, backend: &Backend) -> Finding {
    let format = generation.model.as_ref().and_then(|model| model.format());
    match generation.config.canonicalize.mode {
        CanonicalizeMode::Off => Err("`canonicalize.mode` is `off`".into()),
        _ if let Some(format) = format.filter(|_| !backend.profile().is_held_to_format) => {
            Err(format!(
                "its way of writing the {format} format is not known, so a difference is no mismatch"
            ))
        }
        _ if tokenize::reads_back(backend, false) => Ok("by its ids".into()),
        _ => Ok("by their length alone".into()),
    }
}

fn first_token_check(backend: &Backend) -> Finding {
    match backend.profile() {
        profile if profile.needs_key => Err(NO_KEY.into()),
        _ if !backend.may_ask_logprobs() => Err(
            "set `logprobs = true`, or `--logprobs` for `check`, unless it decodes speculatively"
                .into(),
        ),
        profile if profile.gives_logits => Ok("by its logits".into()),
        _ => Ok("by its logprobs".into()),
    }
}
