//! The first SIGINT or SIGTERM asks for a clean stop; a second ends the process at once.

use std::io::{self, IsTerminal};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::flag;
use signal_hook::iterator::Signals;

const STOP_SIGNALS: [i32; 2] = [SIGINT, SIGTERM];

/// What shells report for a program that Ctrl-C ended.
pub const INTERRUPTED: u8 = 130;

/// A flag that the first signal sets.
pub fn stop_flag() -> io::Result<Arc<AtomicBool>> {
    flag_of(&STOP_SIGNALS)
}

/// For a program that waits for its user between pieces of work.
pub struct Interruptions {
    /// Set by Ctrl-C, and with `is_leaving`.
    pub is_stopping: Arc<AtomicBool>,
    /// Set by SIGTERM, or by the terminal closing.
    pub is_leaving: Arc<AtomicBool>,
    /// While this is set, those two end the process at once.
    pub is_idle: Arc<AtomicBool>,
}

impl Interruptions {
    pub fn catch() -> io::Result<Self> {
        let own = Self { is_stopping: flag_of(&[SIGINT])?, is_leaving: Arc::default(), is_idle: Arc::new(true.into()) };
        flag::register_conditional_default(SIGTERM, Arc::clone(&own.is_leaving))?;
        // Under nohup stdin is no terminal, and a hangup must stay ignored.
        for signal in [SIGTERM].into_iter().chain(io::stdin().is_terminal().then_some(SIGHUP)) {
            flag::register_conditional_default(signal, Arc::clone(&own.is_idle))?;
            flag::register(signal, Arc::clone(&own.is_leaving))?;
            flag::register(signal, Arc::clone(&own.is_stopping))?;
        }
        Ok(own)
    }
}

fn flag_of(signals: &[i32]) -> io::Result<Arc<AtomicBool>> {
    let stop = Arc::new(AtomicBool::new(false));
    for &signal in signals {
        // Actions run in this order, so the exit sees only an earlier signal's flag.
        flag::register_conditional_shutdown(signal, INTERRUPTED.into(), Arc::clone(&stop))?;
        flag::register(signal, Arc::clone(&stop))?;
    }
    Ok(stop)
}

/// The same signals, for a thread that only waits for them.
pub fn stop_requests() -> io::Result<Signals> {
    stop_flag()?;
    Signals::new(STOP_SIGNALS)
}
