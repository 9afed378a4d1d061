//! `outboard config backup` and `outboard config restore`

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use outboard_common::fs::{AtomicFile, MODE_PRIVATE, TEMP_FILE_PREFIX};
use outboard_config::{ClusterFile, FILE_NAME, KeyDirectory, Strictness};

use crate::cluster::load_cluster_file;
use crate::files::create_private_temp_dir;

#[derive(clap::Args)]
pub struct BackupArgs {
    /// The archive to write, which must not exist. It is not encrypted
    archive: PathBuf,
    /// The cluster file, with the directory keys beside it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct RestoreArgs {
    /// An archive from `outboard config backup`
    archive: PathBuf,
    /// The directory to write cluster.toml and keys/ into
    dir: PathBuf,
}

pub fn create_backup(args: &BackupArgs) -> Result<ExitCode> {
    let file = load_cluster_file(args.config.as_deref())?;
    let keys = file.keys();
    ensure!(keys.dir().is_dir(), "{} is not a directory, so there are no keys to back up", keys.dir().display());
    require_absent(&args.archive)?;
    let staging = create_private_temp_dir()?;
    fs::write(staging.path().join(FILE_NAME), &file.text)?;
    std::os::unix::fs::symlink(keys.dir().canonicalize()?, staging.path().join("keys"))?;
    let archive = AtomicFile::create(&args.archive, MODE_PRIVATE)?;
    let mut tar = Command::new("tar");
    tar.args(["--dereference", "-czf", "-", FILE_NAME, "keys"]).current_dir(&staging);
    run_tar(tar.stdout(archive.as_file().try_clone()?))?;
    archive.commit()?;
    let root_note = if keys.authority_path().exists() { "including" } else { "but not" };
    println!("Wrote {}. It has private keys, {root_note} the root key; store it securely.", args.archive.display());
    Ok(ExitCode::SUCCESS)
}

pub fn restore_backup(args: &RestoreArgs) -> Result<ExitCode> {
    let (file_path, keys) = (args.dir.join(FILE_NAME), KeyDirectory::in_cluster_dir(&args.dir));
    require_absent(&file_path).and_then(|()| require_absent(keys.dir()))?;
    let archive = fs::File::open(&args.archive).with_context(|| format!("cannot read {}", args.archive.display()))?;
    let staging = fs::create_dir_all(&args.dir)
        .and_then(|()| tempfile::TempDir::with_prefix_in(TEMP_FILE_PREFIX, &args.dir))
        .with_context(|| format!("cannot write in {}", args.dir.display()))?;
    let (staged_file, staged_keys) = (staging.path().join(FILE_NAME), KeyDirectory::in_cluster_dir(staging.path()));
    let extract = || -> Result<()> {
        let mut tar = Command::new("tar");
        run_tar(tar.args(["--no-same-owner", "-xzf", "-", FILE_NAME, "keys"]).current_dir(&staging).stdin(archive))?;
        ClusterFile::load_with(&staged_file, Strictness::Lenient)?;
        Ok(())
    };
    extract().with_context(|| format!("{} is not a complete backup", args.archive.display()))?;
    fs::rename(staged_keys.dir(), keys.dir())
        .and_then(|()| fs::rename(&staged_file, &file_path))
        .with_context(|| format!("cannot write in {}", args.dir.display()))?;
    println!(
        "Wrote {0} and its keys. `outboard config diff --config {0}` shows any later changes.",
        file_path.display()
    );
    Ok(ExitCode::SUCCESS)
}

fn require_absent(path: &Path) -> Result<()> {
    let is_absent = path.symlink_metadata().is_err();
    ensure!(is_absent, "{} exists already and is never overwritten; choose another path", path.display());
    Ok(())
}

fn run_tar(tar: &mut Command) -> Result<()> {
    let status = tar.status().context("cannot run tar; is it installed?")?;
    ensure!(status.success(), "tar failed with {status}");
    Ok(())
}
