//! Debian's packages, fetched and unpacked by mmdebstrap. None of their scripts runs, so this needs no privileges.
//!
//! The tools that build the images come from these packages too, so that an image does not depend on the build machine.

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::{cache, process};

const SUITE: &str = "trixie";
const DEFAULT_SOURCES: [&str; 2] = [
    "deb http://deb.debian.org/debian trixie main contrib non-free non-free-firmware",
    "deb http://deb.debian.org/debian-security trixie-security main contrib non-free non-free-firmware",
];
pub const LIBRARY_DIR: &str = "/usr/lib/x86_64-linux-gnu";
pub const LOADER: &str = "/usr/lib64/ld-linux-x86-64.so.2";
/// Every timestamp in an image: 2020-01-01, since FAT cannot go back to 1970.
pub const TIMESTAMP: &str = "1577836800";

/// Returns an mmdebstrap command that installs `packages`. Add any further options, then pass it to [`run_mmdebstrap`].
pub fn create_mmdebstrap_command(variant: &str, packages: &[String]) -> Result<Command> {
    let mut command = Command::new("mmdebstrap");
    command.args(["--architectures=amd64", &format!("--variant={variant}")]);
    for package in packages {
        ensure!(is_package_name(package), "{package:?} is not the name of a Debian package");
        command.arg(format!("--include={package}"));
    }
    // mmdebstrap ignores this machine's apt settings, but may need its proxies to reach the mirror.
    let setting_names = ["Acquire::http", "Acquire::https", "Acquire::Check-Valid-Until", "Acquire::Check-Date"];
    let settings = process::run_command(
        "apt-config",
        Command::new("apt-config").args(["dump", "--no-empty"]).args(setting_names),
    )?;
    command.args(settings.lines().map(|setting| format!("--aptopt={setting}")));
    Ok(command)
}

pub fn run_mmdebstrap(command: &mut Command, target: &Path, sources: &[String]) -> Result<()> {
    command.args(["--", SUITE]).arg(target);
    match sources {
        [] => command.args(DEFAULT_SOURCES),
        _ => command.args(sources),
    };
    process::run_command("mmdebstrap", command).map(drop)
}

fn is_package_name(text: &str) -> bool {
    text.starts_with(|first: char| first.is_ascii_alphanumeric())
        && text.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b"+-.".contains(&byte))
}

/// The version of each unpacked package, and the package of each file.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Index {
    pub versions: BTreeMap<String, String>,
    owners: BTreeMap<PathBuf, String>,
}

/// Unpacks `packages` and all they depend on into `dir/tree`.
pub fn unpack(dir: &Path, packages: &[String], sources: &[String]) -> Result<Index> {
    let tree = dir.join("tree");
    let mut command = create_mmdebstrap_command("extract", packages)?;
    // The skipped check guards against package scripts harming this machine, and the extract variant runs none.
    command.args(["--mode=chrootless", "--skip=check/chrootless", "--skip=cleanup/apt/cache"]);
    run_mmdebstrap(&mut command, &tree, sources)?;

    let mut index = Index::default();
    let downloads = tree.join("var/cache/apt");
    for entry in fs::read_dir(downloads.join("archives"))? {
        let deb = entry?.path();
        if deb.extension() == Some(OsStr::new("deb")) {
            let show_args = ["--show", "--showformat=${Package} ${Version}"];
            let name_and_version =
                process::run_command("dpkg-deb", Command::new("dpkg-deb").args(show_args).arg(&deb))?;
            let (name, version) = name_and_version.split_once(' ').context("dpkg-deb printed no version")?;
            index.versions.insert(name.to_owned(), version.to_owned());
            // A package with no files has no checksums either.
            let checksums =
                process::run_command("dpkg-deb", Command::new("dpkg-deb").arg("--info").arg(&deb).arg("md5sums"));
            for (_, path) in checksums.unwrap_or_default().lines().filter_map(|line| line.split_once("  ")) {
                index.owners.insert(Path::new("/").join(path), name.to_owned());
            }
        }
    }
    cache::remove_directory(&downloads)?;
    Ok(index)
}

/// The result of [`unpack`].
pub struct Tree {
    root: PathBuf,
    pub index: Index,
}

impl Tree {
    pub fn new(dir: &Path, index: Index) -> Self {
        Self { root: dir.join("tree"), index }
    }

    /// Returns the path on this machine of the file that a package installs at `image_path`.
    pub fn host_path(&self, image_path: impl AsRef<Path>) -> PathBuf {
        join_under(&self.root, image_path.as_ref())
    }

    pub fn find_package(&self, image_path: &Path) -> Option<&str> {
        self.index.owners.get(image_path).map(String::as_str)
    }

    /// Returns a command that runs `program` with the tree's libraries instead of this machine's.
    pub fn create_command(&self, program: &Path, loader_arguments: &[&OsStr]) -> Command {
        let mut command = Command::new(self.host_path(LOADER));
        command.arg("--library-path").arg(self.host_path(LIBRARY_DIR)).args(loader_arguments).arg(program);
        command
            .env_clear()
            .envs([("SOURCE_DATE_EPOCH", TIMESTAMP), ("E2FSPROGS_FAKE_TIME", TIMESTAMP), ("TZ", "UTC")])
            .env("GCONV_PATH", self.host_path(LIBRARY_DIR).join("gconv"))
            .env("MKE2FS_CONFIG", self.host_path("/etc/mke2fs.conf"));
        command
    }

    /// Runs `program` from the tree, and returns its standard output.
    pub fn run(&self, program: &str, arguments: impl FnOnce(&mut Command) -> &mut Command) -> Result<String> {
        process::run_command(program, arguments(&mut self.create_command(&self.host_path(program), &[])))
    }
}

/// Returns the absolute path `image_path`, rebased onto `root`.
pub fn join_under(root: &Path, image_path: &Path) -> PathBuf {
    root.join(image_path.strip_prefix("/").unwrap_or(image_path))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn package_name_is_validated() {
        assert!(["libstdc++6", "linux-headers-6.12.1+deb13-amd64"].into_iter().all(is_package_name));
        assert!(!["", "-o", "a,b", "a b", "?essential", "./a.deb", "a/sid"].into_iter().any(is_package_name));
    }
}
