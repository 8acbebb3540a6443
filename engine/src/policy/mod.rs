//! Which drafters to ask, and how many rows to verify. It sees no model and no clock, only numbers.
//!
//! A row must earn more tokens than its time would earn elsewhere. So the score of a choice is the tokens that it is
//! expected to yield, less its time at the recent rate. That maximises the rate in the long run, which the best ratio
//! in each round would not. Time is counted in passes of one row.

mod calibration;
mod costs;
mod record;
mod saved;
#[cfg(test)]
mod tests;

use deltafin_drafters::Draft;
use serde::{Deserialize, Serialize};

use costs::Costs;
use record::Record;
pub use saved::PolicyFile;

/// What is left of a round's part in the recent rate, a round later.
const RATE_DECAY: f64 = 0.97;
/// The share of all time that may be lost on trials of each drafter that is out of favour, and of other widths.
const TRIAL_SHARE: f64 = 0.005;
/// The tokens that trials of other widths may lose at first, which is also the most that is saved up for them.
const WIDTH_ALLOWANCE: f64 = 2.5;
/// A trial takes the width that would be best if prices were one of these powers of what they seem, each in turn.
const TRIAL_POWERS: [f64; 2] = [0.6, 1.3];
/// Even a trial that seems to lose nothing is charged this, so that the allowance can build up for a bold one.
const TRIAL_FEE: f64 = 0.03;
/// A drafter must promise more than its cost, since the promise is hopeful and a near thing gains nothing: by this share
/// of the cost, or of a pass if that is less.
const MARGIN_OF_COST: f64 = 0.5;
const MARGIN_OF_PASS: f64 = 0.2;
/// A prompt's rows need no logits, so a short one would make narrow blocks seem cheaper than they are.
const LEAST_TELLING_ROWS: usize = 64;
/// A reply is expected to go on for as long again, and at least this many tokens.
const LEAST_HORIZON: usize = 64;
/// The confidence expected of tokens that a drafter has yet to write, and how many of them are considered.
const HOPE: f64 = 0.8;
const HOPED_FOR: usize = 6;

/// How many drafts to verify, and the tokens that the round is then expected to yield.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Choice {
    pub drafts: usize,
    pub tokens: f64,
    /// What it is expected to lose, if it is a trial that has been paid for.
    paid: f64,
}

impl Choice {
    pub const NONE: Self = Self { drafts: 0, tokens: 1.0, paid: 0.0 };
}

/// What asking a drafter took.
#[derive(Clone, Copy, Default)]
pub struct Effort {
    pub seconds: f64,
    /// The part that went on catching up, and won't recur.
    pub catching_up: f64,
}

/// A draft, verified or not, that is scored for free as the tokens at its positions are committed.
struct Unscored {
    drafter: usize,
    position: usize,
    draft: Draft,
    scored: usize,
}

/// What is one request's own. All that is learned is shared.
#[derive(Default)]
pub struct RequestState {
    kind: usize,
    generated: usize,
    unscored: Vec<Unscored>,
}

pub struct Policy {
    fixed_width: Option<usize>,
    costs: Costs,
    /// The rows and seconds of the prompt's pass, until a round has shown what to compare them with.
    prompt: Option<(usize, f64)>,
    /// For raw prompts and for chats, on which a drafter can fare very differently.
    records: [Vec<Record>; 2],
    /// Of the request that is being drafted for, and the rows of others in its pass.
    kind: usize,
    generated: usize,
    other_rows: usize,
    /// Of all requests together.
    recent_tokens: f64,
    recent_time: f64,
    width_allowance: f64,
    trial_power: usize,
}

impl Policy {
    pub fn new(drafters: usize, fixed_width: Option<usize>) -> Self {
        Self {
            fixed_width,
            costs: Costs::default(),
            prompt: None,
            records: [(); 2].map(|()| (0..drafters).map(|_| Record::default()).collect()),
            kind: 0,
            other_rows: 0,
            recent_tokens: 1.0,
            recent_time: 1.0,
            generated: 0,
            width_allowance: WIDTH_ALLOWANCE,
            trial_power: 0,
        }
    }

    /// Costs and records carry over to a new request. If it is alone, the last one's rate is only a first guess.
    pub fn begin(&mut self, chat: bool, is_alone: bool) -> RequestState {
        if is_alone {
            self.other_rows = 0;
            self.recent_tokens = 4.0 * self.rate();
            self.recent_time = 4.0;
        }
        RequestState { kind: usize::from(chat), ..RequestState::default() }
    }

    /// The choices that follow are for this request, in a pass that has so many rows of others.
    pub fn turn_to(&mut self, request: &RequestState, other_rows: usize) {
        self.kind = request.kind;
        self.generated = request.generated;
        self.other_rows = other_rows;
    }

    /// Tokens a unit of time. Not drafting at all makes it 1.
    fn rate(&self) -> f64 {
        (self.recent_tokens / self.recent_time).max(1.0)
    }

    fn price(&self, choice: Choice) -> f64 {
        self.costs.price(self.other_rows + choice.drafts + 1)
    }

    fn record(&self, drafter: usize) -> &Record {
        &self.records[self.kind][drafter]
    }

    pub fn score(&self, choice: Choice) -> f64 {
        match self.fixed_width {
            Some(_) => choice.tokens + 1e-9 * choice.drafts as f64,
            None => choice.tokens + choice.paid - self.rate() * self.price(choice),
        }
    }

    fn best_choice(&self, record: &Record, confidence: &[f32]) -> Choice {
        best_by(record, confidence, |choice| self.score(choice))
    }

    /// A width that is never taken is never measured, so others are tried as far as their allowance goes.
    fn with_trial(&mut self, drafter: usize, confidence: &[f32]) -> Choice {
        let (power, best) = (TRIAL_POWERS[self.trial_power], self.best_choice(self.record(drafter), confidence));
        // What a drafter on trial claims is too doubtful to price another trial by.
        if self.fixed_width.is_some() || self.record(drafter).is_on_trial {
            return best;
        }
        let supposed = |choice: Choice| choice.tokens - self.rate() * self.price(choice).powf(power);
        let trial = best_by(self.record(drafter), &confidence[..confidence.len().min(2 * best.drafts + 7)], supposed);
        let loss = self.score(best) - self.score(trial);
        if loss + TRIAL_FEE > self.width_allowance && loss < WIDTH_ALLOWANCE / 2.0 {
            return best;
        }
        self.trial_power ^= 1;
        if trial == best || loss + TRIAL_FEE > self.width_allowance {
            return best;
        }
        self.width_allowance -= loss + TRIAL_FEE;
        Choice { paid: loss + 1e-6, ..trial }
    }

    /// Whether to ask a drafter that takes time, with `best` in hand and room for `room` more tokens.
    pub fn worth_asking(&mut self, drafter: usize, best: Choice, backlog: f64, room: usize) -> bool {
        if self.fixed_width.is_some() {
            return true;
        }
        let Some(unit) = self.costs.unit() else { return false };
        let (plain, in_hand) = (self.score(Choice::NONE), self.score(best));
        let usual_lead = &mut self.records[self.kind][drafter].usual_lead;
        *usual_lead += 0.1 * (in_hand - plain - *usual_lead);
        // Catching up has to pay over many rounds, and not just in one where the others are at a loss.
        let to_beat = if backlog > 0.0 { in_hand.max(plain + *usual_lead) } else { in_hand };

        let record = self.record(drafter);
        let gain = record.hoped_mean(|draft| {
            let own = self.score(self.best_choice(record, &draft.confidence[..draft.confidence.len().min(room - 1)]));
            (own - to_beat.max(self.score(draft.rival))).max(0.0)
        });
        let rounds_left = (room.min(self.generated.max(LEAST_HORIZON)) as f64 / self.rate()).max(1.0);
        let cost = record.seconds + backlog / rounds_left;
        let cost = cost + f64::min(MARGIN_OF_COST * cost, MARGIN_OF_PASS * unit);
        let loss = cost - gain * unit / self.rate();
        let record = &mut self.records[self.kind][drafter];
        record.is_on_trial = loss >= 0.0;
        if !record.is_on_trial {
            return true;
        }
        // A trial is charged what it is expected to lose, so a drafter that nearly pays is tried often.
        let trial = loss.max(0.2 * cost) + backlog;
        let affordable = record.allowance >= trial;
        // Savings carry over to the next request's backlog, but a spell of favour doesn't pile them up.
        record.allowance =
            if affordable { (record.allowance - trial).min(4.0 * record.seconds) } else { record.allowance };
        affordable
    }

    /// Whether a drafter should spend `seconds` a step, if the next would add the last of these confidences.
    pub fn pays(&self, drafter: usize, confidence: &[f32], seconds: f64) -> bool {
        let (None, Some(unit)) = (self.fixed_width, self.costs.unit()) else { return true };
        let (record, in_hand) = (self.record(drafter), &confidence[..confidence.len() - 1]);
        let to_beat = self.score(self.best_choice(record, in_hand));
        let hoped = std::iter::repeat_n(HOPE, HOPED_FOR);
        let chances = confidence.iter().map(|&raw| record.calibration.chance(raw)).chain(hoped);
        let (mut tokens, mut all_right) = (1.0, 1.0);
        chances.zip(1usize..).any(|(chance, drafts)| {
            all_right *= chance;
            tokens += all_right;
            let steps = drafts.saturating_sub(in_hand.len()) as f64;
            steps > 0.0
                && self.score(Choice { drafts, tokens, paid: 0.0 }) - self.rate() * steps * seconds / unit > to_beat
        })
    }

    /// The best use of a draft for the positions from `position` on.
    pub fn weigh(
        &mut self,
        request: &mut RequestState,
        drafter: usize,
        draft: &Draft,
        position: usize,
        rival: Choice,
        effort: Effort,
    ) -> Choice {
        let seconds = effort.seconds - effort.catching_up;
        self.records[self.kind][drafter].remember(&draft.confidence, Choice { paid: 0.0, ..rival }, seconds);
        self.recent_time += self.costs.unit().map_or(0.0, |unit| seconds / unit);
        request.unscored.push(Unscored { drafter, position, draft: draft.clone(), scored: 0 });
        self.with_trial(drafter, &draft.confidence)
    }

    /// A prompt tells for free what wide blocks cost, which trials would take many requests to find.
    pub fn prompt_passed(&mut self, rows: usize, seconds: f64) {
        self.prompt = (LEAST_TELLING_ROWS..=costs::MOST_ROWS).contains(&rows).then_some((rows, seconds));
    }

    /// A pass of `rows` rows in all yielded `emitted` tokens. Its time is unknown if a prompt shared it.
    pub fn passed(&mut self, rows: usize, seconds: Option<f64>, emitted: usize) {
        let time = match seconds {
            Some(seconds) => self.costs.record(rows, seconds),
            None => self.costs.price(rows),
        };
        if let Some((rows, seconds)) = self.prompt.take_if(|_| seconds.is_some()) {
            self.costs.record(rows, seconds);
        }
        self.recent_time = RATE_DECAY * (self.recent_time + time);
        self.recent_tokens = RATE_DECAY * (self.recent_tokens + emitted as f64);
        self.width_allowance = (self.width_allowance + TRIAL_SHARE * emitted as f64).min(WIDTH_ALLOWANCE);
    }

    /// Ends a request's round, which had `seconds` of the pass and added the last `emitted` tokens to `history`.
    pub fn round_ended(&mut self, request: &mut RequestState, seconds: f64, emitted: usize, history: &[u32]) {
        request.generated += emitted;
        let records = &mut self.records[request.kind];
        for record in records.iter_mut() {
            record.allowance += TRIAL_SHARE * seconds;
            record.rounds_unasked = record.rounds_unasked.saturating_add(1);
        }
        request.unscored.retain_mut(|Unscored { drafter, position, draft, scored }| {
            for (&actual, &drafted) in history[*position + *scored..].iter().zip(&draft.tokens[*scored..]) {
                records[*drafter].calibration.record(draft.confidence[*scored], actual == drafted);
                *scored += 1;
                if actual != drafted {
                    return false;
                }
            }
            *scored < draft.tokens.len()
        });
    }
}

fn best_by(record: &Record, confidence: &[f32], score: impl Fn(Choice) -> f64) -> Choice {
    let (mut best, mut choice, mut all_right) = ((Choice::NONE, score(Choice::NONE)), Choice::NONE, 1.0);
    for &raw in confidence {
        all_right *= record.calibration.chance(raw);
        choice = Choice { drafts: choice.drafts + 1, tokens: choice.tokens + all_right, paid: 0.0 };
        best = if score(choice) > best.1 { (choice, score(choice)) } else { best };
    }
    best.0
}
