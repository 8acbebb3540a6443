//! The policy in a simulated world, where the best fixed width can be found by trying them all.

use super::*;

#[derive(Clone, Copy)]
struct Guesser {
    /// How often it is right in easy and in hard stretches of text.
    skill: [f32; 2],
    /// What it claims, if not the truth.
    claim: Option<f32>,
    seconds: f64,
    length: usize,
}

const FAIR: Guesser = Guesser { skill: [0.92, 0.5], claim: None, seconds: 0.02, length: 7 };
const HOPELESS: Guesser = Guesser { skill: [0.1, 0.1], claim: Some(0.95), seconds: 0.3, length: 7 };

type Curve = fn(f64) -> f64;
const EXPERTS_STREAMED: Curve = |rows| rows.powf(0.74);
const MIXED: Curve = |rows| 0.3 + 0.7 * rows.powf(0.74);
const TRUNK_STREAMED: Curve = |rows| 0.81 + 0.19 * rows.powf(0.74);
const COMPUTE_BOUND: Curve = |rows| 0.1 + 0.9 * rows;

struct Run {
    rate: f64,
    asked: Vec<usize>,
    widest: usize,
}

/// One request. Every right token is 0. Passes are noisy, and now and then held up.
fn run(policy: &mut Policy, curve: Curve, guessers: &[Guesser], tokens: usize) -> Run {
    let (mut random, mut history, mut seconds) = (fastrand::Rng::with_seed(10), vec![0], 0.0);
    let (mut asked, mut widest) = (vec![0; guessers.len()], 0);
    let mut request = policy.begin(false, true);
    while history.len() < tokens {
        policy.turn_to(&request, 0);
        let (mut best, mut rows) = (Choice::NONE, Vec::new());
        for (index, guesser) in guessers.iter().enumerate() {
            if !policy.worth_asking(index, best, 0.0, 1000) {
                continue;
            }
            let positions = history.len()..history.len() + guesser.length.min(policy.fixed_width.unwrap_or(usize::MAX));
            let skill = |at: usize| guesser.skill[at / 16 % 2];
            let wrong = |at: usize| fastrand::Rng::with_seed((at * 7919) as u64).f32() >= skill(at);
            let draft = Draft {
                tokens: positions.clone().map(|at| u32::from(wrong(at))).collect(),
                confidence: positions.map(|at| guesser.claim.unwrap_or(skill(at))).collect(),
            };
            let choice = policy.weigh(
                &mut request,
                index,
                &draft,
                history.len(),
                best,
                Effort { seconds: guesser.seconds, catching_up: 0.0 },
            );
            (asked[index], seconds) = (asked[index] + 1, seconds + guesser.seconds);
            if policy.score(choice) > policy.score(best) {
                (best, rows) = (choice, draft.tokens[..choice.drafts].to_vec());
            }
        }
        let emitted = 1 + rows.iter().take_while(|&&token| token == 0).count();
        let time = curve(rows.len() as f64 + 1.0);
        let noise = (0.8 + 0.4 * random.f64()) * if random.usize(0..50) == 0 { 6.0 } else { 1.0 };
        history.resize(history.len() + emitted, 0);
        policy.passed(rows.len() + 1, Some(time * noise), emitted);
        policy.round_ended(&mut request, time * noise, emitted, &history);
        (seconds, widest) = (seconds + time, widest.max(rows.len()));
    }
    Run { rate: (history.len() - 1) as f64 / seconds, asked, widest }
}

fn auto(curve: Curve, guessers: &[Guesser], tokens: usize) -> Run {
    run(&mut Policy::new(guessers.len(), None), curve, guessers, tokens)
}

#[test]
fn it_is_close_to_no_drafts_and_to_the_best_fixed_width_or_above_them() {
    let modest = Guesser { claim: Some(0.3), skill: [0.85, 0.85], ..FAIR };
    let boastful = Guesser { claim: Some(0.99), skill: [0.6, 0.6], ..FAIR };
    for (index, curve) in [EXPERTS_STREAMED, MIXED, TRUNK_STREAMED, COMPUTE_BOUND].into_iter().enumerate() {
        for guesser in [FAIR, HOPELESS, modest, boastful] {
            let fixed = (1..=7).map(|width| run(&mut Policy::new(1, Some(width)), curve, &[guesser], 3000).rate);
            let (best, found) = (fixed.fold(0.0, f64::max), auto(curve, &[guesser], 3000).rate);
            assert!(
                found >= 0.97 && found >= 0.95 * best,
                "curve {index}, {:?}: {found} against {best}",
                guesser.skill
            );
        }
    }
}

#[test]
fn a_sure_drafter_gets_long_blocks() {
    let copying = Guesser { skill: [0.999, 0.999], claim: Some(0.98), seconds: 0.0, length: 128 };
    assert!(auto(EXPERTS_STREAMED, &[copying], 2000).widest >= 64);
}

#[test]
fn the_prompt_shows_that_wide_blocks_are_cheap() {
    let copying = Guesser { skill: [0.999, 0.999], claim: Some(0.97), seconds: 0.0, length: 128 };
    let all_experts_soon: Curve = |rows| 4.0 - 3.0 * 0.75f64.powf(rows - 1.0) + 0.01 * rows;
    let mut policy = Policy::new(1, None);
    policy.prompt_passed(200, all_experts_soon(200.0));
    let (told, untold) = (run(&mut policy, all_experts_soon, &[copying], 100), auto(all_experts_soon, &[copying], 100));
    assert!(told.rate > 1.2 * untold.rate, "{} against {}", told.rate, untold.rate);
}

#[test]
fn a_drafter_out_of_favour_returns_when_it_improves_or_passes_get_dearer() {
    let (mut policy, slow) = (Policy::new(1, None), Guesser { seconds: 0.3, ..FAIR });
    assert!(run(&mut policy, MIXED, &[HOPELESS], 1000).asked[0] < 60);
    assert!(run(&mut policy, MIXED, &[Guesser { skill: [0.95, 0.95], ..slow }], 3000).rate > 1.25);

    let mut policy = Policy::new(1, None);
    assert!(run(&mut policy, COMPUTE_BOUND, &[slow], 1000).asked[0] < 80);
    assert!(run(&mut policy, |rows| 20.0 + 0.9 * rows, &[slow], 1000).rate > 2.0 / 20.9);
}

#[test]
fn a_wide_pass_that_was_held_up_at_first_is_not_the_end_of_drafting() {
    let (mut policy, sure) = (Policy::new(1, None), Guesser { skill: [0.97, 0.97], seconds: 1.5, ..FAIR });
    for (rows, seconds) in [(1, 1.0), (8, 12.0), (1, 1.0), (1, 1.0)] {
        policy.passed(rows, Some(seconds), 1);
        policy.round_ended(&mut RequestState::default(), seconds, 1, &[]);
    }
    let curve: Curve = |rows| rows.sqrt();
    let (misled, fresh) = (run(&mut policy, curve, &[sure], 600).rate, auto(curve, &[sure], 600).rate);
    assert!(misled > 0.8 * fresh, "{misled} against {fresh}");
}

#[test]
fn the_larger_of_two_is_asked_only_where_it_adds_enough() {
    let larger = |skill| Guesser { skill, seconds: 0.1, ..FAIR };
    let no_better = auto(TRUNK_STREAMED, &[FAIR, larger(FAIR.skill)], 3000).asked;
    assert!(no_better[1] * 4 < no_better[0], "{no_better:?}");
    let better = auto(TRUNK_STREAMED, &[FAIR, larger([0.93, 0.9])], 3000);
    assert!(better.rate > 1.15 * auto(TRUNK_STREAMED, &[FAIR], 3000).rate);
}

#[test]
fn what_was_learned_carries_over_to_the_next_request() {
    let mut policy = Policy::new(1, None);
    let [first, second] = [(); 2].map(|()| run(&mut policy, EXPERTS_STREAMED, &[HOPELESS], 60).rate);
    assert!(first < 0.9 && second > 0.97, "{first}, {second}");
}

#[test]
fn a_long_backlog_is_not_taken_on_for_a_short_reply() {
    let mut policy = Policy::new(1, None);
    run(&mut policy, TRUNK_STREAMED, &[FAIR], 200);
    let request = policy.begin(false, true);
    policy.turn_to(&request, 0);
    assert!(policy.worth_asking(0, Choice::NONE, 8.0, 1000) && !policy.worth_asking(0, Choice::NONE, 8.0, 4));
}

#[test]
fn prices_follow_the_measured_curve_and_always_rise() {
    let (mut costs, mut random) = (Costs::default(), fastrand::Rng::with_seed(11));
    for _ in 0..400 {
        let rows = random.usize(1..=32);
        costs.record(rows, 0.04 * MIXED(rows as f64) * (0.9 + 0.2 * random.f64()));
    }
    for rows in [2, 5, 16, 32] {
        assert!((costs.price(rows) * costs.unit().unwrap() / (0.04 * MIXED(rows as f64)) - 1.0).abs() < 0.1, "{rows}");
    }
    for _ in 0..2000 {
        costs.record(random.usize(1..=1025), random.choice([0.0, 1e-7, 1.0, 1e6]).unwrap());
        assert!((1..1100).all(|rows| costs.price(rows) < costs.price(rows + 1)));
    }
}
