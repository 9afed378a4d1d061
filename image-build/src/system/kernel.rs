//! Debian's kernel: its image, and modules chosen from it.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

use crate::{
    contents::Contents,
    debian::{Tree, join_under},
};

const MODULES_DIR: &str = "/usr/lib/modules";
/// The index files that modprobe reads. depmod's other output is for tools that are not in an image.
const INDEXES: [&str; 6] = [
    "modules.dep.bin",
    "modules.alias.bin",
    "modules.symbols.bin",
    "modules.builtin.bin",
    "modules.builtin.alias.bin",
    "modules.softdep",
];

pub struct Kernel {
    /// As `uname -r` prints it.
    pub release: String,
    /// Each module's file, keyed by the module's name. A built-in driver has no file.
    modules: BTreeMap<String, Option<PathBuf>>,
}

/// The kernel treats dashes and underscores in a module's name alike.
fn normalize_module_name(name: &str) -> String {
    name.replace('-', "_")
}

impl Kernel {
    pub fn from_tree(tree: &Tree) -> Result<Self> {
        let mut kernels = fs::read_dir(tree.host_path(MODULES_DIR))?;
        let release = kernels.next().context("the packages contain no kernel")??.file_name().to_string_lossy().into();
        anyhow::ensure!(
            kernels.next().is_none(),
            "the packages contain two kernels; remove the extra one from image.packages"
        );
        let mut kernel = Self { release, modules: BTreeMap::new() };
        for (list, is_file) in [("modules.builtin", false), ("modules.order", true)] {
            for line in fs::read_to_string(tree.host_path(kernel.dir().join(list)))?.lines() {
                let name = Path::new(line).file_prefix().unwrap_or_default().to_string_lossy();
                let file = kernel.dir().join(line).with_extension("ko.xz");
                kernel.modules.insert(normalize_module_name(&name), is_file.then_some(file));
            }
        }
        Ok(kernel)
    }

    pub fn image(&self, tree: &Tree) -> PathBuf {
        tree.host_path(format!("/boot/vmlinuz-{}", self.release))
    }

    pub fn dir(&self) -> PathBuf {
        Path::new(MODULES_DIR).join(&self.release)
    }

    /// Adds these modules, the modules they depend on, and whatever firmware of theirs the packages have.
    pub fn add_modules(&self, tree: &Tree, contents: &mut Contents, mut pending: Vec<String>) -> Result<()> {
        let mut seen = BTreeSet::new();
        loop {
            let mut files = Vec::new();
            for name in
                pending.drain(..).map(|name| normalize_module_name(&name)).filter(|name| seen.insert(name.clone()))
            {
                let module_file = self.modules.get(&name);
                files.extend(
                    module_file.with_context(|| format!("Linux {} has no module named {name:?}", self.release))?,
                );
            }
            if files.is_empty() {
                return Ok(());
            }
            files.iter().try_for_each(|file| contents.add_from_tree(tree, file))?;
            let info =
                tree.run("/usr/sbin/modinfo", |command| command.args(files.iter().map(|file| tree.host_path(file))))?;
            pending
                .extend(parse_field(&info, "depends").flat_map(|list| list.split_terminator(',')).map(str::to_owned));
            for firmware in parse_field(&info, "firmware").map(|name| Path::new("/usr/lib/firmware").join(name)) {
                if tree.host_path(&firmware).exists() {
                    contents.add_from_tree(tree, firmware)?;
                }
            }
        }
    }

    /// Adds the indexes that modprobe needs for the modules in `contents`.
    pub fn index_modules(&self, tree: &Tree, contents: &mut Contents, temp_directory: &Path) -> Result<()> {
        let mut modules = Contents::default();
        for (path, entry) in contents.iter().filter(|(path, _)| path.starts_with(self.dir())) {
            modules.add(path, entry.clone())?;
        }
        for list in ["modules.order", "modules.builtin", "modules.builtin.modinfo"] {
            modules.add_from_tree(tree, self.dir().join(list))?;
        }
        modules.link("/lib", "usr/lib")?;
        modules.write_to_directory(temp_directory)?;
        tree.run("/usr/sbin/depmod", |command| {
            command.args(["--config=/dev/null", "--basedir"]).arg(temp_directory).arg(&self.release)
        })?;
        let indexes = INDEXES.map(|name| self.dir().join(name));
        indexes.iter().try_for_each(|index| contents.copy(index, &join_under(temp_directory, index)))
    }
}

/// Returns the values of the field `name` in modinfo's output.
fn parse_field<'a>(info: &'a str, name: &'a str) -> impl Iterator<Item = &'a str> {
    info.lines().filter_map(move |line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim()))
}
