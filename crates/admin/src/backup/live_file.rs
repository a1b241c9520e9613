//! Archives a file that a running server may be writing.

use std::{
    fs::{File, Metadata},
    io::{self, Read, Seek, Write},
    path::Path,
    time::Duration,
};

use tar::{Builder, Header};

/// A larger file is streamed, so it cannot be read again.
const MAX_BUFFERED_BYTES: u64 = 32 << 20;
const MAX_READ_ATTEMPTS: u32 = 5;
const RETRY_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Debug, PartialEq)]
pub enum ReadConsistency {
    Consistent(FileVersion),
    ModifiedDuringRead,
}

/// The size and the modification time.
pub type FileVersion = (u64, std::time::SystemTime);

pub fn append_file(
    archive: &mut Builder<impl Write>,
    path: &Path,
    file: &File,
) -> io::Result<ReadConsistency> {
    let metadata = file.metadata()?;
    let mut header = Header::new_gnu();
    header.set_metadata(&metadata);
    if metadata.len() > MAX_BUFFERED_BYTES {
        // The size in the header is binding, even if the file shrinks or grows.
        archive.append_data(&mut header, path, file.chain(io::repeat(0)).take(metadata.len()))?;
        return check_consistency(file, &metadata);
    }
    let (content, consistency) = read_with_retries(file, read_from_start)?;
    header.set_size(content.len() as u64);
    archive.append_data(&mut header, path, content.as_slice())?;
    Ok(consistency)
}

fn read_from_start(mut file: &File) -> io::Result<Vec<u8>> {
    file.rewind()?;
    let mut content = Vec::new();
    file.take(MAX_BUFFERED_BYTES).read_to_end(&mut content)?;
    Ok(content)
}

fn read_with_retries(
    file: &File,
    mut read: impl FnMut(&File) -> io::Result<Vec<u8>>,
) -> io::Result<(Vec<u8>, ReadConsistency)> {
    let mut attempt_count = 0;
    loop {
        let metadata = file.metadata()?;
        let content = read(file)?;
        let consistency = match content.len() as u64 == metadata.len() {
            true => check_consistency(file, &metadata)?,
            false => ReadConsistency::ModifiedDuringRead,
        };
        attempt_count += 1;
        if consistency != ReadConsistency::ModifiedDuringRead || attempt_count == MAX_READ_ATTEMPTS
        {
            return Ok((content, consistency));
        }
        std::thread::sleep(RETRY_INTERVAL);
    }
}

fn check_consistency(file: &File, before: &Metadata) -> io::Result<ReadConsistency> {
    let after = file.metadata()?;
    let is_unchanged = after.len() == before.len() && after.modified()? == before.modified()?;
    Ok(if is_unchanged {
        ReadConsistency::Consistent((after.len(), after.modified()?))
    } else {
        ReadConsistency::ModifiedDuringRead
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reads a file that grows by one byte during each of the first `write_count` reads.
    fn read_during_writes(write_count: usize) -> (Vec<u8>, ReadConsistency) {
        let file = tempfile::tempfile().unwrap();
        let mut remaining_writes = write_count;
        let read = |mut file: &File| {
            let content = read_from_start(file);
            if remaining_writes > 0 {
                remaining_writes -= 1;
                file.write_all(b"x")?;
            }
            content
        };
        read_with_retries(&file, read).unwrap()
    }

    #[test]
    fn modified_file_is_retried_and_reported_after_max_attempts() {
        let (content, consistency) = read_during_writes(2);
        assert_eq!(content, b"xx");
        assert!(matches!(consistency, ReadConsistency::Consistent((2, _))));
        assert_eq!(read_during_writes(100).1, ReadConsistency::ModifiedDuringRead);
    }
}
