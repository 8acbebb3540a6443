//! What a drive that is free should read next. It sees no files and no threads, only numbers.
//!
//! Drives take work rather than being given it, so one that is slower than thought simply takes less. A layer waits for
//! its slowest read, so towards the end reads are split, and a drive leaves to others what they would finish sooner.

use super::drive_stats::{DEEPEST, DriveStats};
use crate::catalog::{Copies, any_copy};

/// A quarter of K3's expert. So experts land one after another, not all at a layer's end, and each is checked in parts.
const LONGEST_READ: u64 = 4288 << 10;
const LONGEST_GUESS: u64 = LONGEST_READ / 2;
/// Shorter reads cost more in latency than they gain in balance.
const SHORTEST_READ: u64 = 512 << 10;
/// On a busy machine a reader may wake this late, so a fast drive always gets this many seconds of work.
const LEAST_QUEUED: f64 = 8e-4;
/// A thread's checksum and scan beside other work, in bytes a second.
const CHECKING: f64 = 5e9;
/// A read's check may take this share of the time that the layer's reads still need.
const TAPER: f64 = 0.7;
/// Of its share of the remaining bytes, a drive takes this much at once, and leaves the rest to correct errors with.
const BOLDNESS: f64 = 0.5;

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
    /// Whether the drive that is choosing would have to read it through a further buffer.
    pub is_misaligned: bool,
}

fn may_run_dry(drive: &DriveStats) -> bool {
    (drive.in_flight as f64) < LEAST_QUEUED * drive.speed()
}

pub fn has_room(drive: &DriveStats) -> bool {
    let is_within_depth = drive.in_flight + SHORTEST_READ <= drive.depth() as u64 * LONGEST_READ;
    drive.reads < DEEPEST && (is_within_depth || may_run_dry(drive))
}

fn holders(copies: Copies, drive_stats: &[DriveStats]) -> impl Iterator<Item = (usize, &DriveStats)> + Clone {
    drive_stats.iter().enumerate().filter(move |&(drive, _)| copies & any_copy(drive) != 0)
}

/// The index of a claim, and how many of its bytes to read.
pub fn pick(drive: usize, drive_stats: &[DriveStats], claims: &[Claim]) -> Option<(usize, u64)> {
    let own = &drive_stats[drive];
    if !has_room(own) {
        return None;
    }
    let held = || claims.iter().enumerate().filter(|(_, claim)| claim.copies & any_copy(drive) != 0);
    let rank = held().map(|(_, claim)| claim.rank).min()?;
    let (longest, peers) = match rank {
        Rank::Demand => (LONGEST_READ, Rank::Demand),
        Rank::Ahead(_) => (LONGEST_READ, Rank::Ahead(u64::MAX)),
        Rank::Guess(_) if own.reads < own.depth() || may_run_dry(own) => (LONGEST_GUESS, Rank::Guess(usize::MAX)),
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
    let merit = |&(_, claim, help_in): &(usize, &Claim, f64)| (help_in, !claim.is_misaligned);
    let (index, claim, help_in) = urgent.reduce(|best, next| if merit(&next) > merit(&best) { next } else { best })?;
    // The last reads are short, so that their checks end soon after the drives do.
    let seconds_left = rivals().map(|rival| rival.left).sum::<u64>() as f64 / speed_of(claim.copies);
    let checkable = (TAPER * seconds_left * CHECKING) as u64;
    let longest = if rank == Rank::Demand { checkable.clamp(SHORTEST_READ, longest) } else { longest };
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

    fn demand(copies: Copies) -> Claim {
        Claim { rank: Rank::Demand, copies, left: EXPERT, is_misaligned: false }
    }

    fn simulate(speeds: &[f64], copies: impl FnMut(usize) -> Copies) -> f64 {
        simulate_arrays(speeds, 1, 0.0, copies)
    }

    /// Drives whose speeds must be learned read layers of 16 experts. Each has `members` that take whole reads. Readers
    /// wake up to `lateness` seconds late, and a layer ends with its last check. Gives the share of their summed speed.
    fn simulate_arrays(speeds: &[f64], members: usize, lateness: f64, mut copies: impl FnMut(usize) -> Copies) -> f64 {
        let start = Instant::now();
        let mut drive_stats: Vec<_> = speeds.iter().map(|_| DriveStats::new(None, start)).collect();
        let mut busy_until = vec![vec![0.0f64; members]; speeds.len()];
        let (mut seconds, mut bytes, mut random) = (0.0, 0, fastrand::Rng::with_seed(9));
        for _ in 0..200 {
            let mut claims = Vec::from_iter((0..16).map(|expert| demand(copies(expert))));
            // Each read's drive, bytes, start and end.
            let mut reads: Vec<(usize, u64, f64, f64)> = Vec::new();
            let mut checked = 0.0f64;
            loop {
                drive_stats.iter_mut().for_each(|stats| stats.advance(start + Duration::from_secs_f64(seconds)));
                for drive in (0..speeds.len()).cycle().take(DEEPEST * speeds.len()) {
                    let Some((index, take)) = pick(drive, &drive_stats, &claims) else { continue };
                    let free = busy_until[drive].iter_mut().min_by(|a, b| a.total_cmp(b)).unwrap();
                    *free = free.max(seconds + 50e-6) + take as f64 * members as f64 / speeds[drive];
                    reads.push((drive, take, seconds, *free + lateness * random.f64()));
                    drive_stats[drive].begin(take);
                    claims[index].left -= take;
                    claims.retain(|claim| claim.left > 0);
                }
                reads.sort_by(|a, b| b.3.total_cmp(&a.3));
                let Some((drive, take, began, end)) = reads.pop() else { break };
                (seconds, bytes) = (end, bytes + take);
                checked = checked.max(end + take as f64 / CHECKING);
                drive_stats[drive].advance(start + Duration::from_secs_f64(end));
                drive_stats[drive].end(take, Some(Duration::from_secs_f64(end - began)));
            }
            assert!(claims.is_empty());
            seconds = checked;
        }
        bytes as f64 / seconds / speeds.iter().sum::<f64>()
    }

    #[test]
    fn an_array_of_eight_is_found_to_need_a_deep_queue() {
        let share = simulate_arrays(&[36e9], 8, 0.0, |_| any_copy(0));
        assert!(share > 0.9, "{share}");
    }

    #[test]
    fn a_fast_drive_stays_busy_while_its_readers_wake_late() {
        let share = simulate_arrays(&[36e9], 1, 7e-4, |_| any_copy(0));
        assert!(share > 0.85, "{share}");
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
        let claims = ranks.map(|rank| Claim { rank, ..demand(any_copy(0)) });
        let picks = [1, 2, 3, 4].map(|count| pick(0, &drive_stats, &claims[..count]).unwrap());
        assert_eq!(picks, [(0, LONGEST_GUESS), (1, LONGEST_READ), (2, LONGEST_READ), (3, LONGEST_READ)]);
    }
}
