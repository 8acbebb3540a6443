use std::panic::{AssertUnwindSafe, catch_unwind};

use deltafin_kernels::DeviceError;
use deltafin_mini::UnpackError;
use deltafin_storage::StorageError;
use deltafin_text::TextError;
use deltafin_verifier::ModelError;

/// Each is one plain message that names the cause.
#[derive(Debug, thiserror::Error)]
pub enum EngineError {
    /// The options, or the machine, don't allow what was asked for.
    #[error("{0}")]
    Setup(String),
    #[error(transparent)]
    Unpack(#[from] UnpackError),
    #[error(transparent)]
    Storage(#[from] StorageError),
    #[error(transparent)]
    Text(#[from] TextError),
    #[error(transparent)]
    Device(#[from] DeviceError),
    #[error(transparent)]
    Model(#[from] ModelError),
    #[error("the model's logits at position {position} are not numbers: its weights or its config.json are damaged")]
    NotANumber { position: usize },
    #[error("an internal error ended this request: {0}")]
    Panicked(String),
}

/// A panic as an error, for work whose state is dropped if it panics. A failed allocation unwinds too.
pub(crate) fn catch_panic<T>(work: impl FnOnce() -> T) -> Result<T, EngineError> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|panic| match panic.downcast::<DeviceError>() {
        Ok(error) => EngineError::Device(*error),
        Err(panic) => {
            let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            EngineError::Panicked(message.unwrap_or("no message").into())
        }
    })
}
