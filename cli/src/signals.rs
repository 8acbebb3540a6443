//! The first SIGINT or SIGTERM asks for a clean stop; a second ends the process at once.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;
use signal_hook::iterator::Signals;

const STOP_SIGNALS: [i32; 2] = [SIGINT, SIGTERM];

/// What shells report for a program that Ctrl-C ended.
pub const INTERRUPTED: u8 = 130;

/// A flag that the first signal sets.
pub fn stop_flag() -> io::Result<Arc<AtomicBool>> {
    flag_of(&STOP_SIGNALS)
}

/// The same for Ctrl-C alone.
pub fn interrupt_flag() -> io::Result<Arc<AtomicBool>> {
    flag_of(&[SIGINT])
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
