use std::fmt::Display;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
pub enum StorageError {
    #[error("{}: {problem}", path.display())]
    File { path: PathBuf, problem: String },
    #[error("can't {what}: {cause}")]
    System { what: String, cause: std::io::Error },
    #[error("can't fetch {url}: {problem}")]
    Hub { url: String, problem: String },
    #[error("the trunk's weights are too uneven to be packed")]
    Unpackable,
    #[error(transparent)]
    Device(#[from] deltafin_kernels::DeviceError),
    #[error("{0}")]
    Refused(String),
}

impl StorageError {
    /// Whether the hub is down, but not yet for so long that a request should fail.
    pub fn is_worth_waiting_out(&self) -> bool {
        matches!(self, Self::System { cause, .. } if cause.kind() == ErrorKind::NetworkDown && cause.get_ref().is_some())
    }

    pub(crate) fn hub_is_down(file: &str, problem: String) -> Self {
        Self::System {
            what: format!("fetch {file} for now"),
            cause: std::io::Error::new(ErrorKind::NetworkDown, problem),
        }
    }

    pub(crate) fn file(path: &Path, problem: impl Display) -> Self {
        Self::File { path: path.to_owned(), problem: problem.to_string() }
    }

    pub(crate) fn unreadable(path: &Path) -> impl Fn(std::io::Error) -> Self {
        move |cause| Self::file(path, format_args!("can't be read: {cause}"))
    }

    pub(crate) fn unwritable(path: &Path) -> impl Fn(std::io::Error) -> Self {
        move |cause| Self::file(path, format_args!("can't be written: {cause}"))
    }

    /// A file that a fresh copy would mend.
    pub(crate) fn damaged(path: &Path, problem: impl Display) -> Self {
        Self::file(path, format_args!("{problem}; restore the file or download it again"))
    }
}
