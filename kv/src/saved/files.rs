//! The format of a saved file: a header, little-endian F32 values, and the BLAKE3 hash of both.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::path::Path;

use super::keys::{FORMAT_VERSION, Key};

const MAGIC: &[u8; 8] = b"DFNSTATE";
/// Files that are being written, or whose writer was killed.
pub const UNFINISHED: &str = "unfinished-";

/// The layers of a drafter's rows, and their width.
pub type DrafterShape = [u32; 2];

fn header(key: &Key) -> Vec<u8> {
    let numbers = [key.len as u64, key.drafter.unwrap_or(0)].map(u64::to_le_bytes).concat();
    [MAGIC, &FORMAT_VERSION.to_le_bytes()[..], key.hash.as_bytes(), &numbers].concat()
}

pub struct Sink<'a> {
    file: BufWriter<&'a File>,
    checksum: blake3::Hasher,
}

impl Sink<'_> {
    pub fn put<T: bytemuck::NoUninit>(&mut self, values: &[T]) -> io::Result<()> {
        self.checksum.update(bytemuck::cast_slice(values));
        self.file.write_all(bytemuck::cast_slice(values))
    }
}

/// The file appears whole or not at all, and only its owner can read it. It isn't synced: after a power cut the
/// checksum fails, and the prefix is read again.
pub fn write(
    folder: &Path,
    key: &Key,
    drafter: DrafterShape,
    body: impl FnOnce(&mut Sink) -> io::Result<()>,
) -> io::Result<()> {
    let file = tempfile::Builder::new().prefix(UNFINISHED).tempfile_in(folder)?;
    let mut sink = Sink { file: BufWriter::new(file.as_file()), checksum: blake3::Hasher::new() };
    sink.put(&header(key))?;
    sink.put(&drafter)?;
    body(&mut sink)?;
    sink.file.write_all(sink.checksum.finalize().as_bytes())?;
    sink.file.flush()?;
    drop(sink);
    file.persist(folder.join(key.to_string()))?;
    Ok(())
}

pub struct Source {
    file: BufReader<File>,
    checksum: blake3::Hasher,
    left: u64,
    pub drafter: DrafterShape,
}

pub fn damaged(problem: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, problem)
}

impl Source {
    pub fn take<T: bytemuck::Pod>(&mut self, count: usize) -> io::Result<Vec<T>> {
        self.left = self
            .left
            .checked_sub(count.saturating_mul(size_of::<T>()) as u64)
            .ok_or_else(|| damaged("it is cut short"))?;
        let mut values = vec![T::zeroed(); count];
        self.file.read_exact(bytemuck::cast_slice_mut(&mut values))?;
        self.checksum.update(bytemuck::cast_slice(&values));
        Ok(values)
    }
}

/// Gives what `body` made of the file only if all of it was sound.
pub fn read<T>(path: &Path, key: &Key, body: impl FnOnce(&mut Source) -> io::Result<T>) -> io::Result<T> {
    let (file, expected) = (File::open(path)?, header(key));
    let left = file.metadata()?.len();
    let mut source = Source { file: BufReader::new(file), checksum: blake3::Hasher::new(), left, drafter: [0; 2] };
    if source.take::<u8>(expected.len())? != expected {
        return Err(damaged("it is not the file that its name says"));
    }
    source.drafter = [source.take(1)?[0], source.take(1)?[0]];
    let value = body(&mut source)?;
    let checksum = source.checksum.finalize();
    if source.take::<u8>(blake3::OUT_LEN)? != checksum.as_bytes() || source.left > 0 {
        return Err(damaged("its checksum is wrong"));
    }
    Ok(value)
}
