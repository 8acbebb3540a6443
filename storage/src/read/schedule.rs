//! What a drive that is free should read next. It sees no files and no threads, only numbers.
//!
//! Drives take work rather than being given it, so one that is slower than thought simply takes less. A layer waits for
//! its slowest read, so towards the end reads are split, and a drive leaves to others what they would finish sooner.

use super::drive_stats::DriveStats;
use crate::catalog::{Copies, any_copy};

/// An expert of K3's is read whole, but no read holds up an urgent one for longer.
const LONGEST_READ: u64 = 18 << 20;
const LONGEST_GUESS: u64 = 2 << 20;
/// Shorter reads cost more in latency than they gain in balance.
const SHORTEST_READ: u64 = 1 << 20;
/// Two large reads in flight fill a drive. Small ones need more, up to these bytes.
const LARGE_READS: usize = 2;
const SMALL_READS_BYTES: u64 = 6 << 20;
/// Of its share of the remaining bytes, a drive takes this much at once, and leaves the rest to correct errors with.
const BOLDNESS: f64 = 0.6;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rank {
    /// A pass waits for it.
    Demand,
    /// It will be needed, in this order.
    Ahead(u64),
    /// It may be needed, the likeliest first.
    Guess(usize),
}

/// A read that has not been handed out whole.
pub struct Claim {
    pub rank: Rank,
    pub copies: Copies,
    pub left: u64,
}

fn holders(copies: Copies, drive_stats: &[DriveStats]) -> impl Iterator<Item = (usize, &DriveStats)> + Clone {
    drive_stats.iter().enumerate().filter(move |&(drive, _)| copies & any_copy(drive) != 0)
}

/// The index of a claim, and how many of its bytes to read.
pub fn pick(drive: usize, drive_stats: &[DriveStats], claims: &[Claim]) -> Option<(usize, u64)> {
    let own = &drive_stats[drive];
    if own.reads >= LARGE_READS && own.in_flight >= SMALL_READS_BYTES {
        return None;
    }
    let held = || claims.iter().enumerate().filter(|(_, claim)| claim.copies & any_copy(drive) != 0);
    let rank = held().map(|(_, claim)| claim.rank).min()?;
    let (longest, peers) = match rank {
        Rank::Demand => (LONGEST_READ, Rank::Demand),
        Rank::Ahead(_) => (LONGEST_READ, Rank::Ahead(u64::MAX)),
        Rank::Guess(_) if own.reads < LARGE_READS => (LONGEST_GUESS, Rank::Guess(usize::MAX)),
        Rank::Guess(_) => return None,
    };
    let rivals = || claims.iter().filter(|claim| claim.rank <= peers);
    let speed_of = |copies| holders(copies, drive_stats).map(|(_, stats)| stats.speed()).sum::<f64>();

    // First what the other drives can least help with.
    let mut busy_for: Vec<_> = drive_stats.iter().map(|stats| stats.backlog() / stats.speed()).collect();
    for claim in rivals() {
        let seconds = claim.left as f64 / speed_of(claim.copies);
        holders(claim.copies, drive_stats).for_each(|(holder, _)| busy_for[holder] += seconds);
    }
    let help_in = |claim: &Claim| {
        let others = holders(claim.copies, drive_stats).filter(|&(holder, _)| holder != drive);
        others.map(|(holder, _)| busy_for[holder]).fold(f64::INFINITY, f64::min)
    };
    let urgent = held().filter(|(_, claim)| claim.rank == rank).map(|(index, claim)| (index, claim, help_in(claim)));
    let (index, claim, help_in) = urgent.reduce(|best, next| if next.2 > best.2 { next } else { best })?;
    let rounded = |bytes: u64| if bytes + SHORTEST_READ > claim.left { claim.left } else { bytes };
    if help_in.is_infinite() {
        return Some((index, rounded(longest)));
    }

    let drives = holders(claim.copies, drive_stats);
    let reach = drives.clone().fold(0, |all, (holder, _)| all | any_copy(holder));
    let shared = |rival: &Claim| rival.left as f64 * speed_of(rival.copies & reach) / speed_of(rival.copies);
    let bytes = rivals().map(shared).sum::<f64>() + drives.clone().map(|(_, stats)| stats.backlog()).sum::<f64>();
    let horizon = bytes / speed_of(claim.copies);
    let take = rounded(((BOLDNESS * (horizon * own.speed() - own.backlog())) as u64).clamp(SHORTEST_READ, longest));
    // A drive is trusted with no more than it has shown that it can read.
    let take = if own.in_flight + take > own.bytes_read { rounded(SHORTEST_READ) } else { take };
    let finish = |stats: &DriveStats| (stats.backlog() + take as f64) / stats.speed();
    let soonest = drives.map(|(_, stats)| finish(stats)).fold(f64::INFINITY, f64::min);
    let is_in_time = finish(own) <= horizon.max(soonest) && own.in_flight <= own.bytes_read;
    (is_in_time || own.is_due_a_trial()).then_some((index, take))
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, Instant};

    use super::*;

    const EXPERT: u64 = 17_547_264;
    const SPEEDS: [f64; 4] = [13.6e9, 7.1e9, 7.1e9, 5.7e9];

    /// Drives whose speeds must be learned read layers of 16 experts. Gives the share of their summed speed.
    fn simulate(speeds: &[f64], mut copies: impl FnMut(usize) -> Copies) -> f64 {
        let (start, mut seconds, mut bytes) = (Instant::now(), 0.0, 0);
        let mut drive_stats: Vec<_> = speeds.iter().map(|_| DriveStats::new(None, start)).collect();
        for _ in 0..200 {
            let mut claims = Vec::from_iter((0..16).map(|expert| Claim {
                rank: Rank::Demand,
                copies: copies(expert),
                left: EXPERT,
            }));
            // Each read's drive, bytes and end.
            let mut reads: Vec<(usize, u64, f64)> = Vec::new();
            loop {
                for drive in (0..speeds.len()).cycle().take(4 * speeds.len()) {
                    let Some((index, take)) = pick(drive, &drive_stats, &claims) else { continue };
                    let free =
                        reads.iter().filter(|read| read.0 == drive).map(|read| read.2).fold(seconds + 50e-6, f64::max);
                    reads.push((drive, take, free + take as f64 / speeds[drive]));
                    drive_stats[drive].begin(take);
                    claims[index].left -= take;
                    claims.retain(|claim| claim.left > 0);
                }
                reads.sort_by(|a, b| b.2.total_cmp(&a.2));
                let Some((drive, take, end)) = reads.pop() else { break };
                (seconds, bytes) = (end, bytes + take);
                drive_stats.iter_mut().for_each(|stats| stats.advance(start + Duration::from_secs_f64(seconds)));
                drive_stats[drive].end(take, true);
            }
            assert!(claims.is_empty());
        }
        bytes as f64 / seconds / speeds.iter().sum::<f64>()
    }

    #[test]
    fn unequal_drives_finish_a_layer_together() {
        for count in 1..=4 {
            assert!(simulate(&SPEEDS[..count], |_| !0) > 0.96, "{count} drives");
        }
        assert!(simulate(&[7e9, 7e9, 0.02e9], |_| !0) > 0.96, "a slow drive holds nothing up");

        let mut random = fastrand::Rng::with_seed(8);
        let half_replicated =
            |_| (1..4).filter(|_| random.bool()).fold(any_copy(0), |copies, drive| copies | any_copy(drive));
        assert!(simulate(&SPEEDS, half_replicated) > 0.9);
    }

    #[test]
    fn demand_goes_before_the_trunk_and_the_trunk_before_guesses() {
        let drive_stats = [DriveStats::new(None, Instant::now())];
        let ranks = [Rank::Guess(0), Rank::Ahead(5), Rank::Ahead(4), Rank::Demand];
        let claims = ranks.map(|rank| Claim { rank, copies: any_copy(0), left: EXPERT });
        let picks = [1, 2, 3, 4].map(|count| pick(0, &drive_stats, &claims[..count]).unwrap());
        assert_eq!(picks, [(0, LONGEST_GUESS), (1, EXPERT), (2, EXPERT), (3, EXPERT)]);
    }
}
