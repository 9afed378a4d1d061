//! The contents of a file system that is being built: its paths, and the source of each file's data.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File, Permissions},
    io::{self, Write},
    os::unix::{
        ffi::OsStrExt,
        fs::{MetadataExt, PermissionsExt, symlink},
    },
    path::{Component, Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use cpio::newc::{self, ModeFileType};

use crate::{
    cache,
    debian::{Tree, join_under},
};

/// These are symbolic links to the directories of the same names under `/usr`, as in Debian.
pub const MERGED_DIRS: [&str; 4] = ["bin", "lib", "lib64", "sbin"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Entry {
    Directory,
    /// A file on this machine.
    Copy(PathBuf),
    Data(Vec<u8>),
    Link(PathBuf),
}

#[derive(Clone, Default)]
pub struct Contents {
    /// Keyed by absolute path. The parent of every entry is an entry too, and sorts before it.
    entries: BTreeMap<PathBuf, Entry>,
    /// The Debian packages that files were taken from.
    pub packages: BTreeSet<String>,
}

/// Resolves `.`, `..` and [`MERGED_DIRS`] without touching any disk, so the result cannot leave the image.
pub fn normalize_path(path: &Path) -> PathBuf {
    let mut result = PathBuf::from("/");
    for component in path.components() {
        match component {
            Component::Normal(name) => {
                if MERGED_DIRS.iter().any(|dir| result == Path::new("/").join(dir)) {
                    result = join_under(Path::new("/usr"), &result);
                }
                result.push(name);
            }
            Component::ParentDir => drop(result.pop()),
            _ => {}
        }
    }
    result
}

impl Contents {
    pub fn get(&self, path: impl AsRef<Path>) -> Option<&Entry> {
        self.entries.get(&normalize_path(path.as_ref()))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Path, &Entry)> {
        self.entries.iter().map(|(path, entry)| (path.as_path(), entry))
    }

    /// Adds `entry` and its parent directories. Fails if `path` already has a different entry.
    pub fn add(&mut self, path: impl AsRef<Path>, entry: Entry) -> Result<()> {
        let path = normalize_path(path.as_ref());
        let Some(parent) = path.parent() else {
            ensure!(entry == Entry::Directory, "/ must be a directory");
            return Ok(());
        };
        self.add(parent, Entry::Directory)?;
        ensure!(
            *self.entries.entry(path.clone()).or_insert_with(|| entry.clone()) == entry,
            "the image already has a different entry at {}",
            path.display()
        );
        Ok(())
    }

    pub fn write(&mut self, path: impl AsRef<Path>, data: impl Into<Vec<u8>>) -> Result<()> {
        self.add(path, Entry::Data(data.into()))
    }

    pub fn link(&mut self, path: impl AsRef<Path>, target: impl Into<PathBuf>) -> Result<()> {
        self.add(path, Entry::Link(target.into()))
    }

    /// Adds the file or directory `source` from this machine at `path`.
    pub fn copy(&mut self, path: impl AsRef<Path>, source: &Path) -> Result<()> {
        let source = source.canonicalize().with_context(|| format!("cannot find {}", source.display()))?;
        for entry in cache::walk_sorted(&source) {
            let entry = entry?;
            let target = path.as_ref().join(entry.path().strip_prefix(&source)?);
            match entry.file_type() {
                kind if kind.is_dir() => self.add(target, Entry::Directory)?,
                kind if kind.is_file() => self.add(target, Entry::Copy(entry.path().to_owned()))?,
                kind if kind.is_symlink() => self.link(target, fs::read_link(entry.path())?)?,
                _ => bail!("{} is not a regular file, a directory or a symbolic link", entry.path().display()),
            }
        }
        Ok(())
    }

    /// Adds the file or directory that a package installs at `path`. For a symbolic link it adds the target too.
    pub fn add_from_tree(&mut self, tree: &Tree, path: impl AsRef<Path>) -> Result<()> {
        let path = normalize_path(path.as_ref());
        let source = tree.host_path(&path);
        let metadata = source.symlink_metadata().with_context(|| format!("no package has {}", path.display()))?;
        if metadata.is_dir() {
            self.add(&path, Entry::Directory)?;
            return fs::read_dir(source)?.try_for_each(|entry| self.add_from_tree(tree, path.join(entry?.file_name())));
        }
        if metadata.is_symlink() {
            let (target, is_new) = (fs::read_link(source)?, self.get(&path).is_none());
            self.link(&path, &target)?;
            return if is_new { self.add_from_tree(tree, path.with_file_name("").join(target)) } else { Ok(()) };
        }
        self.packages.extend(tree.find_package(&path).map(str::to_owned));
        self.add(path, Entry::Copy(source))
    }

    /// Replaces each copied file whose path matches `predicate` with the result of `transform` on its source.
    pub fn rewrite(
        &mut self,
        predicate: impl Fn(&Path) -> bool,
        transform: impl Fn(&Path) -> Result<Vec<u8>>,
    ) -> Result<()> {
        for (_, entry) in self.entries.iter_mut().filter(|(path, _)| predicate(path)) {
            if let Entry::Copy(source) = entry {
                *entry = Entry::Data(transform(source)?);
            }
        }
        Ok(())
    }

    /// Writes every entry below `dir`, with modes that do not depend on the umask.
    pub fn write_to_directory(&self, dir: &Path) -> Result<()> {
        for (path, entry) in [(Path::new("/"), &Entry::Directory)].into_iter().chain(self.iter()) {
            let target = join_under(dir, path);
            let set_mode = || fs::set_permissions(&target, Permissions::from_mode(entry.mode()?));
            match entry {
                Entry::Directory => fs::create_dir_all(&target).and_then(|()| set_mode()),
                Entry::Copy(source) => fs::copy(source, &target).and_then(|_| set_mode()),
                Entry::Data(data) => fs::write(&target, data).and_then(|()| set_mode()),
                Entry::Link(destination) => symlink(destination, &target),
            }
            .with_context(|| format!("cannot write {}", target.display()))?;
        }
        Ok(())
    }

    /// Writes a cpio archive for an initrd. The kernel unpacks concatenated archives in order.
    pub fn write_cpio(&self, mut output: impl Write) -> Result<()> {
        for (inode, (path, entry)) in (1..).zip(self.iter()) {
            let (kind, size, mut bytes): (_, u64, Box<dyn io::Read>) = match entry {
                Entry::Directory => (ModeFileType::Directory, 0, Box::new(io::empty())),
                Entry::Copy(source) => (ModeFileType::Regular, source.metadata()?.len(), Box::new(File::open(source)?)),
                Entry::Data(data) => (ModeFileType::Regular, data.len() as u64, Box::new(&data[..])),
                Entry::Link(target) => {
                    (ModeFileType::Symlink, target.as_os_str().len() as u64, Box::new(target.as_os_str().as_bytes()))
                }
            };
            let name = path.strip_prefix("/")?.to_string_lossy();
            let size = size.try_into().with_context(|| format!("{name} is too large for an initrd"))?;
            let header = newc::Builder::new(&name).ino(inode).mode(entry.mode()?).set_mode_file_type(kind);
            let mut writer = header.write(&mut output, size);
            io::copy(&mut bytes, &mut writer)?;
            writer.finish()?;
        }
        Ok(newc::trailer(output)?.flush()?)
    }
}

impl Entry {
    fn mode(&self) -> io::Result<u32> {
        Ok(match self {
            Self::Copy(source) if source.metadata()?.mode() & 0o100 == 0 => 0o644,
            Self::Data(_) => 0o644,
            _ => 0o755,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn normalized_path_stays_in_image() {
        assert_eq!(normalize_path(Path::new("/lib/a/../b")), Path::new("/usr/lib/b"));
        assert_eq!(normalize_path(Path::new("/lib")), Path::new("/lib"));
        let mut rng = fastrand::Rng::with_seed(6);
        for _ in 0..2000 {
            let parts = (0..rng.usize(..8)).map(|_| rng.choice(["..", ".", "", "lib", "usr", "x"]).unwrap());
            let path = normalize_path(parts.collect::<Vec<_>>().join("/").as_ref());
            assert!(path.is_absolute() && path.components().all(|part| part != Component::ParentDir));
            assert_eq!(normalize_path(&path), path);
        }
    }

    #[test]
    fn conflicting_entries_are_rejected() {
        let mut contents = Contents::default();
        contents.write("/usr/bin/a", "1").unwrap();
        contents.write("/bin/a", "1").unwrap();
        assert!(contents.write("/bin/a", "2").unwrap_err().to_string().contains("/usr/bin/a"));
        contents.link("/out", "/tmp").unwrap();
        assert!(contents.write("/out/file", "").is_err());
    }

    #[test]
    fn archive_lists_parents_first() {
        let mut contents = Contents::default();
        contents.write("/a/b", "text").unwrap();
        contents.link("/a.link", "a/b").unwrap();
        let mut bytes = Vec::new();
        contents.write_cpio(&mut bytes).unwrap();
        assert_eq!(bytes.len() % 4, 0);
        let mut rest = &bytes[..];
        for expected in [("a", 0o40755, 0), ("a/b", 0o100644, 4), ("a.link", 0o120755, 3)] {
            let reader = newc::Reader::new(rest).unwrap();
            assert_eq!((reader.entry().name(), reader.entry().mode(), reader.entry().file_size()), expected);
            rest = reader.finish().unwrap();
        }
        assert!(newc::Reader::new(rest).unwrap().entry().is_trailer());
    }
}
