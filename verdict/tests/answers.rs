//! Answers drawn from made-up logits by a sampler written here, then weighed.
#![cfg(test)]

use fastrand::Rng;
use plumbline_verdict::protocol::{PositionScores, TokenScore};
use plumbline_verdict::{
    AnswerEvidence, Detector, ErrorCounts, Noise, Observation, PenaltyScope, Sampler,
    TokenCertainty, Vocabulary, certainties, position_error,
};

const VOCABULARY: usize = 100;
const LISTED: usize = 48;
const PROMPT: [u32; 3] = [1, 2, 3];

fn sampler(change: impl FnOnce(&mut Sampler)) -> Sampler {
    let mut sampler = Sampler::default();
    change(&mut sampler);
    sampler
}

fn greedy() -> Sampler {
    sampler(|sampler| sampler.temperature = 0.0)
}

fn normal(random: &mut Rng) -> f64 {
    (-2.0 * (1.0 - random.f64()).ln()).sqrt() * (std::f64::consts::TAU * random.f64()).cos()
}

fn position(logits: &[f64], token: usize, temperature: f64) -> PositionScores {
    let best = logits.iter().copied().fold(f64::MIN, f64::max);
    let log_total = |by: f64| {
        logits.iter().map(|logit| ((logit - best) / by).exp()).sum::<f64>().ln() + best / by
    };
    let total = log_total(1.0);
    let score = |id: usize| TokenScore { id: id as u32, logprob: (logits[id] - total) as f32 };
    let mut top: Vec<TokenScore> = (0..logits.len()).map(score).collect();
    top.sort_by(|a, b| b.logprob.total_cmp(&a.logprob));
    top.truncate(LISTED);
    let tempered_log_sum_exp = log_total(if temperature > 0.0 { temperature } else { 1.0 }) as f32;
    PositionScores { token: score(token), top, log_sum_exp: total as f32, tempered_log_sum_exp }
}

/// vLLM's order of steps, or llama.cpp's.
fn draw(mut logits: Vec<f64>, answer: &[u32], how: &Sampler, random: &mut Rng) -> usize {
    for (id, logit) in (0..).zip(&mut logits) {
        let times = answer.iter().filter(|&&seen| seen == id).count() as f64;
        if times > 0.0 || PROMPT.contains(&id) {
            *logit *=
                if *logit > 0.0 { 1.0 / how.repetition_penalty } else { how.repetition_penalty };
        }
        *logit -= times * how.frequency_penalty + times.min(1.0) * how.presence_penalty;
    }
    let mut order: Vec<usize> = (0..logits.len()).collect();
    order.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    let best = logits[order[0]];
    if how.is_greedy() {
        return order[0];
    }
    let weight = |id: usize, temperature: f64| ((logits[id] - best) / temperature).exp();
    let cutting = if how.truncates_first { 1.0 } else { how.temperature };
    order.truncate(if how.top_k > 0 { how.top_k } else { VOCABULARY });
    let mut nucleus = how.top_p * order.iter().map(|&id| weight(id, cutting)).sum::<f64>();
    order.retain(|&id| {
        let is_kept = nucleus > 0.0 && weight(id, cutting) >= how.min_p;
        nucleus -= weight(id, cutting);
        is_kept
    });
    let mut point = random.f64() * order.iter().map(|&id| weight(id, how.temperature)).sum::<f64>();
    let passes = |id: &&usize| {
        point -= weight(**id, how.temperature);
        point <= 0.0
    };
    *order.iter().find(passes).unwrap_or(&order[0])
}

/// The mean score of answers that a server with this much noise in its logits writes.
fn mean_score(used: &Sampler, assumed: &Sampler, noise: f64, answers: usize) -> f64 {
    let all = weighed(used, assumed, noise, answers);
    all.iter().map(|evidence| evidence.score).sum::<f64>() / answers as f64
}

fn weighed(used: &Sampler, assumed: &Sampler, noise: f64, answers: usize) -> Vec<AnswerEvidence> {
    let random = &mut Rng::with_seed(3);
    let mut one = || {
        let (mut answer, mut positions) = (Vec::new(), Vec::new());
        for _ in 0..50 {
            let spread = 2.0 + 4.0 * random.f64();
            let logits: Vec<f64> = (0..VOCABULARY).map(|_| 5.0 + spread * normal(random)).collect();
            let theirs = logits.iter().map(|logit| logit + noise * normal(random)).collect();
            let token = draw(theirs, &answer, used, random);
            answer.push(token as u32);
            positions.push(position(&logits, token, assumed.temperature));
        }
        weigh(&positions, assumed)
    };
    (0..answers).map(|_| one()).collect()
}

fn weigh(positions: &[PositionScores], sampler: &Sampler) -> AnswerEvidence {
    AnswerEvidence::weigh(
        &PROMPT,
        positions,
        &vec![TokenCertainty::Exact; positions.len()],
        sampler,
        Noise::BITS_16,
    )
}

#[test]
fn rounding_noise_scores_next_to_nothing_under_every_sampler() {
    let samplers = [
        greedy(),
        Sampler::default(),
        sampler(|it| it.temperature = 0.05),
        sampler(|it| it.temperature = 1.8),
        sampler(|it| (it.temperature, it.top_p, it.top_k) = (0.6, 0.95, 20)),
        sampler(|it| (it.temperature, it.min_p) = (1.3, 0.1)),
        sampler(|it| (it.temperature, it.top_p, it.truncates_first) = (0.5, 0.9, true)),
        sampler(|it| (it.temperature, it.repetition_penalty) = (0.0, 1.3)),
        sampler(|it| (it.presence_penalty, it.frequency_penalty) = (1.5, 0.5)),
    ];
    let means = samplers.map(|how| mean_score(&how, &how, 0.08, 40));
    let overall = means.iter().sum::<f64>() / means.len() as f64;
    assert!(overall < 0.005 && means.iter().all(|&mean| mean < 0.03), "{means:?}");
}

#[test]
fn wrong_logits_and_wrong_settings_score_high() {
    let warm = sampler(|it| it.temperature = 0.7);
    let penalised = sampler(|it| (it.temperature, it.repetition_penalty) = (0.0, 1.2));
    assert!(mean_score(&greedy(), &greedy(), 1.0, 20) > 0.9);
    assert!(mean_score(&warm, &warm, 2.0, 20) > 0.7);
    assert!(mean_score(&penalised, &greedy(), 0.0, 20) > 0.7);
}

#[test]
fn the_mean_test_gains_only_on_noise_that_is_more_than_allowed() {
    let observed = |how: Sampler, noise| -> Vec<_> {
        let all = weighed(&how, &how, noise, 150).into_iter();
        all.map(|it| Observation { score: 0.0, mild: it.mild }).collect()
    };
    let warm = sampler(|it| (it.temperature, it.top_p) = (0.3, 0.95));
    for how in [greedy(), warm] {
        assert!(observed(how, 0.08).iter().map(Observation::payoff).sum::<f64>() < 150.0);
        let mut detector = Detector::default();
        assert!(observed(how, 0.35).into_iter().any(|it| detector.observe(it)));
    }
}

/// In a large mixture of experts, a router's tie now and then moves every logit by several nats.
#[test]
fn ties_in_a_router_leave_both_assumptions_of_the_detector_true() {
    let random = &mut Rng::with_seed(5);
    for how in [greedy(), sampler(|it| it.temperature = 0.7)] {
        let mut errors = ErrorCounts::default();
        let mut one = |_| {
            let exact: Vec<f64> = (0..VOCABULARY).map(|_| 4.0 * normal(random)).collect();
            let size =
                0.1 * (0.5 * normal(random)).exp() * if random.u8(..50) == 0 { 10.0 } else { 1.0 };
            let theirs: Vec<f64> =
                exact.iter().map(|logit| logit + size * normal(random)).collect();
            let [listed, expected] = [&theirs, &exact].map(|logits| {
                position(logits, 0, 1.0)
                    .top
                    .iter()
                    .map(|it| (it.id, it.logprob.into()))
                    .collect::<Vec<_>>()
            });
            errors.extend(position_error(&listed, &expected));
            position(&exact, draw(theirs, &[], &how, random), how.temperature)
        };
        let positions: Vec<_> = (0..20_000).map(&mut one).collect();
        let noise = errors.noise().unwrap();
        let observed = positions.chunks(100).map(|answer| {
            let it = AnswerEvidence::weigh(
                &PROMPT,
                answer,
                &vec![TokenCertainty::Exact; 100],
                &how,
                noise,
            );
            (it.score, Observation { score: it.score, mild: it.mild }.payoff())
        });
        let (score, payoff) =
            observed.fold((0.0, 0.0), |sum, it| (sum.0 + it.0 / 200.0, sum.1 + it.1 / 200.0));
        assert!(score <= 0.012 && payoff <= 1.0, "{score} {payoff}");
    }
}

#[test]
fn a_token_that_a_grammar_forbids_is_left_out_of_the_choice() {
    let masked = position(&[10.0, 9.5, 8.0], 1, 0.7).without(|id| id == 0, 0.7).unwrap();
    let expected = position(&[-1e4, 9.5, 8.0], 1, 0.7);
    assert!((masked.token.logprob - expected.token.logprob).abs() < 1e-4);
    assert!((masked.tempered_log_sum_exp - expected.tempered_log_sum_exp).abs() < 1e-4);
    assert_eq!(position(&[20.0, 9.5], 1, 0.7).without(|id| id == 0, 0.7), None);
}

#[test]
fn a_near_tie_is_never_a_fault_and_one_odd_token_scores_nothing() {
    let second_best = |gap: f64| position(&[10.0, 10.0 - gap, 0.0], 1, 0.0);
    assert_eq!(weigh(&vec![second_best(0.4); 2000], &greedy()).score, 0.0);
    assert_eq!(weigh(&[second_best(8.0)], &greedy()).score, 0.0);
    assert_eq!(weigh(&vec![second_best(8.0); 2], &greedy()).score, 1.0);
    assert_eq!(weigh(&[second_best(0.0), second_best(20.0)], &greedy()).impossible, Some(1));
}

#[test]
fn a_seed_lets_a_client_pick_bad_luck_but_not_tokens_that_were_cut() {
    let second_best = |token| {
        let mut logits = [0.0; 21];
        (logits[0], logits[token]) = (10.0, 4.0);
        position(&logits, token, 1.0)
    };
    let unlucky: Vec<_> = (1..21).map(second_best).collect();
    assert_eq!(weigh(&unlucky, &Sampler::default()).score, 1.0);
    assert_eq!(weigh(&unlucky, &sampler(|it| it.is_seeded = true)).score, 0.0);
    assert_eq!(weigh(&unlucky, &sampler(|it| (it.is_seeded, it.min_p) = (true, 0.1))).score, 1.0);
}

#[test]
fn a_penalty_forgets_what_is_out_of_its_scope() {
    // Token 1 is in the prompt, and the best unless it is penalised.
    let second_best = [position(&[9.0, 10.0, 0.0], 0, 0.0)];
    let gap = |scope| {
        let how = sampler(|it| {
            (it.temperature, it.repetition_penalty, it.repetition_scope) = (0.0, 2.0, scope)
        });
        weigh(&second_best, &how).tokens[0].gap.round()
    };
    assert_eq!(
        [PenaltyScope::All, PenaltyScope::Last(3), PenaltyScope::Last(2), PenaltyScope::Answer]
            .map(gap),
        [0.0, 0.0, 1.0, 1.0]
    );
}

struct Words;

impl Vocabulary for Words {
    fn spelling(&self, id: u32) -> &[u8] {
        ["tokens", "tok", " are", " fun", "<pad>", "<end>"][id as usize].as_bytes()
    }

    fn is_hidden(&self, id: u32) -> bool {
        id >= 4
    }

    fn is_stop(&self, id: u32) -> bool {
        id == 5
    }
}

#[test]
fn another_spelling_of_the_same_text_is_not_held_against_it() {
    let wanting = |wanted: usize, token: usize| {
        let logits: Vec<f64> = (0..6)
            .map(|id| if id == wanted { 20.0 } else { -f64::from(u8::from(id != token)) })
            .collect();
        position(&logits, token, 0.0)
    };
    let split = [wanting(1, 0), wanting(3, 2), wanting(2, 3), wanting(5, 5)];
    let expected = [
        TokenCertainty::Or(vec![1]),
        TokenCertainty::Unknown,
        TokenCertainty::Exact,
        TokenCertainty::Exact,
    ];
    assert_eq!(certainties(&split, &Words, &greedy()), expected);
    // A token that the server leaves out of the text may have come first.
    assert_eq!(
        certainties(&[wanting(0, 0), wanting(4, 2), wanting(3, 3)], &Words, &greedy()),
        [TokenCertainty::Exact]
    );
}

struct Syllables;

impl Vocabulary for Syllables {
    fn spelling(&self, id: u32) -> &[u8] {
        ["Ther", "aly", "p", " ", "6", " model", "The", "?"][id as usize].as_bytes()
    }

    fn is_hidden(&self, _: u32) -> bool {
        false
    }

    fn is_stop(&self, _: u32) -> bool {
        false
    }
}

/// A model sampled `The` `ral` `yp`, though it liked `Ther` better.
#[test]
fn a_made_up_word_that_we_split_wrongly_leaves_no_evidence() {
    let unlikely = |token: usize| {
        let logit = |id| match (token, id) {
            (0, 0) | (1.., 7) => 10.0,
            (0, 6) => 9.0,
            _ if id == token => 0.0,
            _ => -5.0,
        };
        position(&(0..8).map(logit).collect::<Vec<_>>(), token, 1.0)
    };
    let known =
        certainties(&(0..6).map(unlikely).collect::<Vec<_>>(), &Syllables, &Sampler::default());
    let known: Vec<_> = known.iter().map(|it| *it != TokenCertainty::Unknown).collect();
    assert_eq!(known, [true, false, false, false, false, true]);
}
