//! What the GPU back ends have in common: memory behind [`Buffer`]s and [`Matrix`]es, and deciding who multiplies what.

mod rates;
mod sharing;

use std::any::Any;
use std::panic::RefUnwindSafe;
use std::sync::atomic::AtomicBool;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use crate::{Activation, Buffer, Cpu, Device, DeviceError, ExpertRows, Matrix};
pub use rates::Rates;
pub(crate) use rates::rates;
pub(crate) use sharing::Sharing;

type Result<T> = std::result::Result<T, DeviceError>;

/// A smaller matrix is not worth pinning, nor handing to the processor.
pub(crate) const SMALL_BYTES: u64 = 1 << 20;
/// Uploads that hold the host's memory until they are done, and the card's until the kernels get to them. The card may
/// have more as far as its budget is unused.
pub(crate) const UPLOAD_AHEAD_BYTES: u64 = 256 << 20;
/// Uploads ahead of need leave this much of the budget, so that they are seldom thrown out again.
const STAGING_MARGIN: u64 = 256 << 20;
/// In bytes a second, until it has been measured.
const ASSUMED_UPLOAD: f64 = 25e9;

/// Only the back end that made it looks inside.
pub(crate) trait CardMemory: Any + Send + Sync + RefUnwindSafe {
    fn card_number(&self) -> usize {
        0
    }
}

impl dyn CardMemory {
    /// # Panics
    /// If it is another back end's.
    pub fn own<T: CardMemory>(&self) -> &T {
        (self as &dyn Any).downcast_ref().expect("this device's memory")
    }
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn out_of_memory() -> DeviceError {
    DeviceError(
        "the GPU is out of memory; close what else uses it, lower --gpu-memory or --context, or use --device cpu"
            .into(),
    )
}

/// What a card knows of the bus and the processor.
pub(crate) struct Pace {
    rates: OnceLock<Rates>,
    /// How many times its measured time the processor has needed lately, beside the readers and the bus.
    slowness: Mutex<f64>,
    /// Of the bus. An estimate.
    busy_until: Mutex<Instant>,
    mirrors: Mutex<sharing::Mirrors>,
    /// Whether any routed expert has been a large one in the host's memory.
    has_far_experts: AtomicBool,
}

impl Pace {
    pub fn new() -> Self {
        Self {
            rates: OnceLock::new(),
            slowness: Mutex::new(1.0),
            busy_until: Mutex::new(Instant::now()),
            mirrors: Mutex::default(),
            has_far_experts: AtomicBool::new(false),
        }
    }

    /// The seconds until the bus is free.
    fn backlog(&self) -> f64 {
        lock(&self.busy_until).saturating_duration_since(Instant::now()).as_secs_f64()
    }

    fn upload_seconds(&self, bytes: u64) -> f64 {
        bytes as f64 / self.rates.get().map_or(ASSUMED_UPLOAD, |rates| rates.upload)
    }

    pub fn note_upload(&self, bytes: u64) {
        let mut busy_until = lock(&self.busy_until);
        *busy_until = Instant::now().max(*busy_until) + Duration::from_secs_f64(self.upload_seconds(bytes));
    }
}

/// A back end, as far as [`Sharing`] needs it.
pub(crate) trait Card: Device + Sized {
    /// What a product takes besides its weights and results.
    const PRODUCT_SCRATCH: u64;

    /// For weights that aren't worth uploading.
    fn processor(&self) -> &Cpu;

    fn pace(&self) -> &Pace;

    /// The cards after the first, which only run experts.
    fn helpers(&self) -> &[Self] {
        &[]
    }

    /// What is left of the budget.
    fn room(&self) -> u64;

    /// What is still to be uploaded for this matrix.
    fn bytes_to_upload(&self, matrix: &Matrix) -> u64;

    /// Uploads each, and waits.
    fn carry(&self, matrices: &[&Matrix]) -> Result<()>;

    /// For a kernel to fill.
    fn blank(&self, rows: usize, width: usize) -> Result<Buffer>;

    fn project_on_card(&self, weights: &[&Matrix], x: &Buffer) -> Result<Vec<Buffer>>;

    /// Sets the card to work on what it has only recorded so far.
    fn start(&self) -> Result<()> {
        Ok(())
    }

    fn experts_on_card(
        &self,
        experts: &[&ExpertRows],
        activation: Activation,
        x: &Buffer,
        results: &mut Buffer,
    ) -> Result<()>;

    /// Writes `values`, a row for each of these `rows`.
    fn put_rows(&self, buffer: &mut Buffer, rows: &[usize], values: &[f32]) -> Result<()>;
}
