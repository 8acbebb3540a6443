//! The progress of a long job, on stderr: a bar on a terminal, and elsewhere a line now and then.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use deltafin_storage::{Progress, Size, StayAwake};
use indicatif::{HumanDuration, ProgressBar, ProgressFinish, ProgressStyle};

use crate::console;

const OF_BYTES: &str = "{msg} {wide_bar} {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left";
const OF_LINES: &str = "{msg} {wide_bar} {pos} of {len}, {elapsed} so far, {eta} left";

pub struct Meter {
    bar: ProgressBar,
    spell: fn(u64) -> String,
    seconds_a_line: u64,
    lines: AtomicU64,
}

impl Meter {
    fn new(what: &str, total: u64, template: &str, spell: fn(u64) -> String, seconds_a_line: u64) -> Self {
        let style = ProgressStyle::with_template(template).expect("the template is well formed");
        let bar = ProgressBar::new(total).with_style(style).with_message(what.to_owned());
        Self { bar: bar.with_finish(ProgressFinish::AndClear), spell, seconds_a_line, lines: AtomicU64::new(0) }
    }

    pub fn of_lines(what: &str, done: usize, total: usize) -> Self {
        let meter = Self::new(what, total as u64, OF_LINES, |count| count.to_string(), 60);
        meter.bar.set_position(done as u64);
        meter.bar.reset_eta();
        meter
    }

    pub fn advance(&self, amount: u64) {
        let Self { bar, spell, .. } = self;
        bar.inc(amount);
        let due = bar.elapsed().as_secs() / self.seconds_a_line;
        if bar.is_hidden() && self.lines.fetch_max(due, Relaxed) < due {
            let [done, total] = [bar.position(), bar.length().unwrap_or(0)].map(spell);
            console::note(&format!("{}: {done} of {total}, {} left\n", bar.message(), HumanDuration(bar.eta())));
        }
    }

    /// A line above the bar.
    pub fn note(&self, line: &str) {
        self.bar.suspend(|| console::note(&format!("{line}\n")));
    }
}

/// For a transfer of `total` bytes.
pub fn with_meter<T>(what: &str, total: u64, work: impl FnOnce(Progress) -> T) -> T {
    let meter = Meter::new(what, total, OF_BYTES, |bytes| Size(bytes).to_string(), 10);
    let _awake = StayAwake::begin();
    work(&|bytes| meter.advance(bytes))
}
