//! How long to go on trying a hub that fails.

use std::time::{Duration, Instant};

/// For a hub that has never answered, whose address may simply be wrong; and for one that has.
const PATIENCE: [Duration; 2] = [Duration::from_secs(16), Duration::from_secs(8 * 60)];
/// For one that answered an earlier process, though the machine may now be offline. The time that this one has run is
/// added, as it has that much more to lose.
const KNOWN_PATIENCE: Duration = Duration::from_secs(30);
/// Longer than any pause and timeout together. After it, nobody was trying, or the process didn't run.
const LONGEST_GAP: Duration = Duration::from_secs(100);
const WORTH_A_WORD: Duration = Duration::from_secs(3);

/// Shared by all transfers, so that each new one doesn't start counting again.
#[derive(Default)]
pub struct Outage {
    has_answered: bool,
    known_since: Option<Instant>,
    /// Its first failure and its last.
    failures: Option<(Instant, Instant)>,
    is_reported: bool,
}

impl Outage {
    pub fn of_a_known_hub(now: Instant) -> Self {
        Self { known_since: Some(now), ..Self::default() }
    }

    pub fn end(&mut self) {
        *self = Self { has_answered: true, ..Self::default() };
    }

    /// Takes note of a failure, and says whether to try again.
    pub fn bears(&mut self, problem: &str, now: Instant) -> bool {
        let first = self.failures.filter(|&(_, last)| now - last < LONGEST_GAP).map_or(now, |(first, _)| first);
        self.failures = Some((first, now));
        let known = self.known_since.map(|since| PATIENCE[1].min(KNOWN_PATIENCE + (first - since)));
        let patience = known.unwrap_or(PATIENCE[usize::from(self.has_answered)]);
        if now - first > WORTH_A_WORD && !std::mem::replace(&mut self.is_reported, true) {
            tracing::warn!("the hub is failing ({problem}); trying for up to {} s", patience.as_secs());
        }
        now - first < patience
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hub_that_has_answered_gets_eight_minutes_in_which_the_process_ran() {
        let start = Instant::now();
        let given_up_at = |outage: &mut Outage, from: u64| {
            (from..).find(|&second| !outage.bears("down", start + Duration::from_secs(second))).unwrap() - from
        };
        let mut outage = Outage::default();
        assert_eq!(given_up_at(&mut outage, 0), 16);
        outage.end();
        assert_eq!(given_up_at(&mut outage, 20), 480);
        assert_eq!(given_up_at(&mut outage, 510), 0, "the next request doesn't wait again");
        assert_eq!(given_up_at(&mut outage, 5000), 480);
        let known = [0, 100, 9000].map(|from| given_up_at(&mut Outage::of_a_known_hub(start), from));
        assert_eq!(known, [30, 130, 480]);
    }
}
