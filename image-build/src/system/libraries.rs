//! Finds the shared libraries that an image's programs need, so that the image contains only those.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::Read,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use goblin::elf::{Elf, header};

use crate::{
    contents::{Contents, Entry, normalize_path},
    debian::{LIBRARY_DIR, Tree},
};

/// Adds libraries from `tree` until every program and library in `contents` has all it links to.
pub fn add_required_libraries(tree: &Tree, contents: &mut Contents) -> Result<()> {
    let mut visited = BTreeSet::new();
    loop {
        let pending: Vec<(PathBuf, PathBuf)> = contents
            .iter()
            .filter_map(|(path, entry)| match entry {
                Entry::Copy(source) if visited.insert(path.to_owned()) => Some((path.to_owned(), source.clone())),
                _ => None,
            })
            .collect();
        if pending.is_empty() {
            return Ok(());
        }
        for (path, source) in pending {
            add_dependencies_of(tree, contents, &path, &source)
                .with_context(|| format!("cannot resolve the libraries of {}", path.display()))?;
        }
    }
}

fn add_dependencies_of(tree: &Tree, contents: &mut Contents, path: &Path, source: &Path) -> Result<()> {
    let mut header_bytes = Vec::new();
    File::open(source)?.take(64).read_to_end(&mut header_bytes)?;
    // Firmware is often ELF too, for some other processor.
    let is_host_executable = |head: header::Header| {
        head.e_machine == header::EM_X86_64 && [header::ET_EXEC, header::ET_DYN].contains(&head.e_type)
    };
    if !header_bytes.starts_with(header::ELFMAG) || !Elf::parse_header(&header_bytes).is_ok_and(is_host_executable) {
        return Ok(());
    }
    let bytes = fs::read(source)?;
    let elf = Elf::parse(&bytes)?;
    if let Some(loader) = elf.interpreter.filter(|loader| contents.get(loader).is_none()) {
        contents.add_from_tree(tree, loader)?;
    }

    let origin = path.parent().unwrap_or(path).to_string_lossy();
    let runpath_dirs = elf.runpaths.iter().chain(&elf.rpaths).flat_map(|list| list.split(':'));
    let dirs: Vec<_> = runpath_dirs
        .chain([LIBRARY_DIR])
        .map(|dir| normalize_path(dir.replace("${ORIGIN}", &origin).replace("$ORIGIN", &origin).as_ref()))
        .collect();
    for library in elf.libraries {
        let mut candidates = dirs.iter().map(|dir| dir.join(library));
        if candidates.clone().any(|candidate| contents.get(candidate).is_some()) {
            continue;
        }
        match candidates.find(|candidate| tree.host_path(candidate).symlink_metadata().is_ok()) {
            Some(candidate) => contents.add_from_tree(tree, candidate)?,
            // A service may find a library of its own through LD_LIBRARY_PATH.
            None => ensure!(
                contents.iter().any(|(other, _)| other.ends_with(library)),
                "{library} is missing; add its Debian package to image.packages, or the file to image.files"
            ),
        }
    }
    Ok(())
}
