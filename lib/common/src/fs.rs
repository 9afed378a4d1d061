//! Atomic file replacement: a reader, a crash or a power failure sees either the old contents or the new.
//!
//! Every error message names the file.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use tempfile::{NamedTempFile, TempPath};

/// Readable by everyone.
pub const MODE_PUBLIC: u32 = 0o644;
/// Readable by the owner only.
pub const MODE_PRIVATE: u32 = 0o600;
/// The name prefix of temporary files. Every release uses this one, so that each can remove what another left behind.
pub const TEMP_FILE_PREFIX: &str = ".draft";

/// A temporary file that replaces its destination on [`commit`](Self::commit), and is removed if it is dropped first.
#[derive(Debug)]
pub struct AtomicFile {
    temp_file: NamedTempFile,
    destination: PathBuf,
}

impl AtomicFile {
    /// Creates the temporary file in the directory of `destination`. The umask does not affect `mode`.
    pub fn create(destination: impl AsRef<Path>, mode: u32) -> io::Result<Self> {
        let destination = destination.as_ref().to_owned();
        let temp_file = NamedTempFile::with_prefix_in(TEMP_FILE_PREFIX, get_parent_directory(&destination))
            .map_err(|error| add_path_context(&destination, error))?;
        Self::from_temp_file(temp_file, destination, mode)
    }

    /// Like [`create`](Self::create), but creates or truncates `temp_path`, so that crashes leave at most one temporary
    /// file behind. The destination must have a single writer.
    pub fn create_with_temp_path(
        destination: impl AsRef<Path>,
        temp_path: impl AsRef<Path>,
        mode: u32,
    ) -> io::Result<Self> {
        let (destination, temp_path) = (destination.as_ref().to_owned(), temp_path.as_ref());
        let open = || {
            let file = File::options().write(true).create(true).truncate(true).mode(MODE_PRIVATE).open(temp_path)?;
            Ok(NamedTempFile::from_parts(file, TempPath::try_from_path(temp_path)?))
        };
        let temp_file = open().map_err(|error| add_path_context(&destination, error))?;
        Self::from_temp_file(temp_file, destination, mode)
    }

    fn from_temp_file(temp_file: NamedTempFile, destination: PathBuf, mode: u32) -> io::Result<Self> {
        match temp_file.as_file().set_permissions(Permissions::from_mode(mode)) {
            // FAT has no per-file mode, and fails with EPERM.
            Err(error) if error.kind() != ErrorKind::PermissionDenied => Err(add_path_context(&destination, error)),
            _ => Ok(Self { temp_file, destination }),
        }
    }

    /// The path of the temporary file, for another program to write to.
    pub fn temp_path(&self) -> &Path {
        self.temp_file.path()
    }

    pub fn as_file(&self) -> &File {
        self.temp_file.as_file()
    }

    /// Replaces the destination, and returns once the change is on stable storage.
    pub fn commit(mut self) -> io::Result<()> {
        rename_durably(self.temp_file.path(), &self.destination)?;
        self.temp_file.disable_cleanup(true);
        Ok(())
    }

    /// Replaces the destination without flushing. The change survives a crash of the process, but a power failure may
    /// leave the destination truncated.
    pub fn commit_without_sync(self) -> io::Result<()> {
        let Self { temp_file, destination } = self;
        temp_file.persist(&destination).map(drop).map_err(|error| add_path_context(&destination, error.error))
    }
}

impl Write for AtomicFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.as_file().write(bytes).map_err(|error| add_path_context(&self.destination, error))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Atomically and durably replaces `path` with a file that has `contents` and `mode`.
pub fn write_atomic(path: impl AsRef<Path>, contents: impl AsRef<[u8]>, mode: u32) -> io::Result<()> {
    let mut file = AtomicFile::create(path, mode)?;
    file.write_all(contents.as_ref())?;
    file.commit()
}

/// Like [`write_atomic`], but creates missing parent directories, and does nothing if `path` has `contents` already.
pub fn write_if_changed(path: impl AsRef<Path>, contents: impl AsRef<[u8]>, mode: u32) -> io::Result<()> {
    let (path, contents) = (path.as_ref(), contents.as_ref());
    if fs::read(path).is_ok_and(|existing| existing == contents) {
        return Ok(());
    }
    fs::create_dir_all(get_parent_directory(path)).map_err(|error| add_path_context(path, error))?;
    write_atomic(path, contents, mode)
}

/// Flushes `source`, renames it to `destination`, and flushes the directory of `destination`.
pub fn rename_durably(source: impl AsRef<Path>, destination: impl AsRef<Path>) -> io::Result<()> {
    let (source, destination) = (source.as_ref(), destination.as_ref());
    let rename = || {
        let file = File::open(source)?;
        file.sync_all()?;
        fs::rename(source, destination)?;
        // FAT stores a file's size and first cluster in its directory entry, which the rename has moved.
        file.sync_all()?;
        File::open(get_parent_directory(destination))?.sync_all()
    };
    rename().map_err(|error| add_path_context(destination, error))
}

/// Removes the temporary files that a crash left in `directory`, which need not exist. No other process may be writing
/// to it.
pub fn remove_temp_files(directory: impl AsRef<Path>) -> io::Result<()> {
    let directory = directory.as_ref();
    let remove = || {
        for entry in fs::read_dir(directory)? {
            let entry = entry?;
            if entry.file_name().as_encoded_bytes().starts_with(TEMP_FILE_PREFIX.as_bytes()) {
                fs::remove_file(entry.path())?;
            }
        }
        io::Result::Ok(())
    };
    match remove() {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(add_path_context(directory, error)),
        _ => Ok(()),
    }
}

fn get_parent_directory(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn add_path_context(path: &Path, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("cannot write {}: {error}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn write_replaces_contents_and_mode() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("a/file");
        write_if_changed(&path, "old", MODE_PUBLIC).unwrap();
        write_atomic(&path, "new", 0o660).unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"new");
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o660);
        assert_eq!(fs::read_dir(path.with_file_name("")).unwrap().count(), 1);
    }

    #[test]
    fn fixed_temp_path_is_truncated() {
        let directory = tempfile::tempdir().unwrap();
        let (path, temp_path) = (directory.path().join("file"), directory.path().join("file.draft"));
        fs::write(&temp_path, "left by a crash").unwrap();
        let mut file = AtomicFile::create_with_temp_path(&path, &temp_path, MODE_PRIVATE).unwrap();
        file.write_all(b"new").unwrap();
        file.commit_without_sync().unwrap();
        assert_eq!((fs::read(&path).unwrap(), temp_path.exists()), (b"new".to_vec(), false));
    }

    #[test]
    fn drop_keeps_destination() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("file");
        fs::write(&path, "old").unwrap();
        AtomicFile::create(&path, MODE_PRIVATE).unwrap().write_all(b"new").unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"old");
        assert_eq!(fs::read_dir(&directory).unwrap().count(), 1);
    }

    #[test]
    fn failed_commit_removes_temp_file() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("directory");
        fs::create_dir(&path).unwrap();
        let message = write_atomic(&path, "new", MODE_PRIVATE).unwrap_err().to_string();
        assert!(message.starts_with(&format!("cannot write {}: ", path.display())), "{message}");
        assert_eq!(fs::read_dir(&directory).unwrap().count(), 1);
    }

    #[test]
    fn cleanup_removes_only_temp_files() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("file");
        fs::write(&path, "old").unwrap();
        std::mem::forget(AtomicFile::create(&path, MODE_PRIVATE).unwrap());
        remove_temp_files(&directory).unwrap();
        let remaining: Vec<_> = fs::read_dir(&directory).unwrap().map(|entry| entry.unwrap().path()).collect();
        assert_eq!(remaining, [path]);
    }
}
