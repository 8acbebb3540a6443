//! Reading a file past the page cache, which would only evict the trunk to keep experts that aren't read again.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::fingerprints::Stamp;

/// A direct read's offset, length and address are multiples of this.
pub const PAGE: usize = 4096;

#[cfg(target_os = "linux")]
fn open_direct(path: &Path) -> io::Result<File> {
    use std::os::unix::fs::OpenOptionsExt;
    File::options().read(true).custom_flags(rustix::fs::OFlags::DIRECT.bits() as i32).open(path)
}

#[cfg(target_os = "macos")]
fn open_direct(path: &Path) -> io::Result<File> {
    let file = File::open(path)?;
    rustix::fs::fcntl_nocache(&file, true).map_err(|_| ErrorKind::InvalidInput)?;
    Ok(file)
}

/// How one drive is read. A file is opened for each read, which costs microseconds; so none is held open, and a drive
/// that was unplugged works again when it is back.
#[derive(Default)]
pub struct Access {
    is_buffered: AtomicBool,
}

impl Access {
    pub fn is_direct(&self) -> bool {
        !self.is_buffered.load(Relaxed)
    }

    /// Fills at least `needed` bytes of whole pages, or as many as the file has, and says how many, with the
    /// file's stamp afterwards. If its length is given, one of another length is an error.
    pub fn read(
        &self,
        path: &Path,
        len: Option<u64>,
        offset: u64,
        pages: &mut [u8],
        needed: usize,
    ) -> io::Result<(usize, Stamp)> {
        let mut fill = |file: File| {
            let mut filled = 0;
            while filled < needed {
                // A short read may end inside a page, where a direct one can't resume.
                let from = filled / PAGE * PAGE;
                match file.read_at(&mut pages[from..], offset + from as u64) {
                    Ok(count) if from + count > filled => filled = from + count,
                    Ok(_) => break,
                    Err(cause) if cause.kind() == ErrorKind::Interrupted => {}
                    Err(cause) => return Err(cause),
                }
            }
            let about = file.metadata()?;
            match len.filter(|&expected| expected != about.len()) {
                Some(expected) => Err(io::Error::other(format!("the file has {} bytes, not {expected}", about.len()))),
                None => Ok((filled, about.into())),
            }
        };
        if self.is_direct() {
            match open_direct(path).and_then(&mut fill) {
                Err(cause) if cause.kind() == ErrorKind::InvalidInput && path.is_file() => {}
                result => return result,
            }
            if !self.is_buffered.swap(true, Relaxed) {
                tracing::warn!(
                    "{} can't be read directly; reading its drive through the page cache, which is slower",
                    path.display()
                );
            }
        }
        fill(File::open(path)?)
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_of_direct_reads_at_opening_or_at_the_first_read_falls_back() {
        let (refused_at_opening, mut page) = (Access::default(), [0; PAGE]);
        assert!(refused_at_opening.read(Path::new("/proc/version"), None, 0, &mut page, 5).unwrap().0 >= 5);
        assert!(page.starts_with(b"Linux") && !refused_at_opening.is_direct());

        // A file system that reads directly refuses this offset and this address.
        let program = std::env::current_exe().unwrap();
        assert!(Access::default().read(&program, None, 1, &mut page[1..], 3).unwrap().0 >= 3);
        assert_eq!(&page[1..4], b"ELF");
    }
}
