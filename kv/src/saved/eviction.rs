//! Which files of saved state go when room is needed: those that are cheapest to make again, for their time unused.

use std::collections::HashMap;
use std::time::Duration;

use deltafin_kernels::PAGE_ROWS;

/// Each request lists them.
pub const MOST_PREFIXES: usize = 512;

/// The start of a page's hash.
pub type PageId = u64;

pub enum Contents {
    Page(PageId),
    /// Its whole pages, if they are known.
    Prefix(Option<Vec<PageId>>),
    /// A paused pass or an unfinished reply.
    Work,
}

pub struct SavedFile {
    pub contents: Contents,
    /// What would have to be read again without it and without any other.
    pub tokens: usize,
    pub bytes: u64,
    pub idle: Duration,
}

/// `idle` is in any unit.
pub fn worth(tokens: usize, idle: f64) -> f64 {
    tokens as f64 / (idle + 1.0)
}

impl SavedFile {
    fn pages(&self) -> &[PageId] {
        if let Contents::Prefix(Some(pages)) = &self.contents { pages } else { &[] }
    }

    /// A page is touched after each prefix that needs it.
    fn may_need(&self, page: &Self) -> bool {
        matches!(self.contents, Contents::Prefix(None)) && self.tokens >= page.tokens && self.idle >= page.idle
    }

    /// A prefix costs only the tokens past the pages of a shorter one that it continues.
    fn worth<'a>(&self, others: impl Iterator<Item = &'a Self>) -> f64 {
        let own = self.pages();
        let is_continued = |other: &Self| {
            let theirs = other.pages();
            other.tokens < self.tokens && theirs.last().is_some_and(|last| own.get(theirs.len() - 1) == Some(last))
        };
        let shared = others.filter(|other| is_continued(other)).map(|other| other.pages().len()).max().unwrap_or(0);
        worth(self.tokens.saturating_sub(shared * PAGE_ROWS), self.idle.as_secs_f64())
    }
}

/// The indexes of the files to remove, in an order that strands none, so that the rest take at most `room` and leave a
/// place for one more prefix. The `spared` pages are that one's.
pub fn choose(files: &[SavedFile], room: u64, spared: &[PageId]) -> Vec<usize> {
    let (mut pages, mut others): (Vec<usize>, Vec<_>) =
        (0..files.len()).partition(|&index| matches!(files[index].contents, Contents::Page(_)));
    let mut users = HashMap::<PageId, usize>::new();
    files.iter().flat_map(SavedFile::pages).chain(spared).for_each(|&page| *users.entry(page).or_default() += 1);
    pages.sort_by_key(|&page| std::cmp::Reverse(files[page].idle));
    let mut bytes: u64 = files.iter().map(|file| file.bytes).sum();
    let mut chosen = Vec::new();
    loop {
        pages.retain(|&index| {
            let page = &files[index];
            let is_used = matches!(page.contents, Contents::Page(id) if users.get(&id) > Some(&0));
            let stays = bytes <= room || is_used || others.iter().any(|&other| files[other].may_need(page));
            if !stays {
                bytes -= page.bytes;
                chosen.push(index);
            }
            stays
        });
        let worth = |at: usize| files[others[at]].worth(others.iter().map(|&other| &files[other]));
        let is_enough = bytes <= room && others.len() < MOST_PREFIXES;
        let worths = (0..others.len()).filter(|_| !is_enough).map(|at| (at, worth(at)));
        let Some((cheapest, _)) = worths.min_by(|a, b| a.1.total_cmp(&b.1)) else { return chosen };
        let index = others.swap_remove(cheapest);
        files[index].pages().iter().for_each(|page| *users.entry(*page).or_default() -= 1);
        bytes -= files[index].bytes;
        chosen.push(index);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// With its pages, which are numbered from `first`, before it.
    fn prefix(files: &mut Vec<SavedFile>, tokens: usize, first: u64, idle: u64, lists_pages: bool) -> usize {
        let pages = Vec::from_iter((first..).take(tokens / PAGE_ROWS));
        let idle = Duration::from_secs(idle);
        for (&id, count) in pages.iter().zip(1..) {
            if !files.iter().any(|file| matches!(file.contents, Contents::Page(known) if known == id)) {
                files.push(SavedFile { contents: Contents::Page(id), tokens: count * PAGE_ROWS, bytes: 1, idle });
            }
        }
        files.push(SavedFile { contents: Contents::Prefix(lists_pages.then_some(pages)), tokens, bytes: 30, idle });
        files.len() - 1
    }

    #[test]
    fn short_and_redundant_prefixes_go_before_a_long_one_until_that_is_very_old() {
        for lists_pages in [true, false] {
            let first_to_go = |idle| {
                let mut files = Vec::new();
                let long = prefix(&mut files, 20_000, 0, idle, lists_pages);
                let short = prefix(&mut files, 70, 1000, 60, true);
                let all = files.iter().map(|file| file.bytes).sum::<u64>();
                let chosen = choose(&files, all - 1, &[]);
                [long, short].map(|index| chosen == [index])
            };
            assert_eq!([first_to_go(3600), first_to_go(86_400)], [[false, true], [true, false]]);
        }
        let mut files = Vec::new();
        prefix(&mut files, 20_000, 0, 100, true);
        let next_turn = prefix(&mut files, 20_100, 0, 90, true);
        prefix(&mut files, 3000, 1000, 100, true);
        assert_eq!(choose(&files, files.iter().map(|file| file.bytes).sum::<u64>() - 1, &[]), [next_turn]);
    }

    #[test]
    fn any_room_is_kept_to_and_no_prefix_loses_a_page() {
        let mut random = fastrand::Rng::with_seed(5);
        for _ in 0..300 {
            let mut files = Vec::new();
            for _ in 0..random.usize(..12) {
                prefix(&mut files, random.usize(1..4000), 100 * random.u64(..4), random.u64(..999), true);
            }
            let room = random.u64(..400);
            let chosen = choose(&files, room, &[]);
            let left = Vec::from_iter((0..files.len()).filter(|index| !chosen.contains(index)).map(|at| &files[at]));
            assert!(left.iter().map(|file| file.bytes).sum::<u64>() <= room);
            let is_left =
                |id: &PageId| left.iter().any(|file| matches!(file.contents, Contents::Page(own) if own == *id));
            assert!(left.iter().flat_map(|file| file.pages()).all(is_left));
        }
    }
}
