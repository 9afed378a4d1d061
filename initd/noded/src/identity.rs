//! The node's key: either flashed with its image, or generated here and certified by the netboot server.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use outboard_appliance::paths;
use outboard_common::fs::{MODE_PRIVATE, MODE_PUBLIC, remove_temp_files, write_atomic, write_if_changed};
use outboard_config::{Config, KeyDirectory, format_revoked_keys};
use outboard_identity::{Identity, Role};

const EXPIRY_WARNING_DAYS: u64 = 90;
/// A key that is being written to the boot partition. FAT has no journal, so the write is repeated from this copy after
/// a power failure.
const PENDING_KEY_PATH: &str = "/var/lib/outboard/pending-key.pem";
/// A renewal is stored beside the key file, so that the key is never rewritten on a file system without a journal.
const RENEWED_CHAIN_PATH: &str = "/boot/keys/renewed.crt";

/// Loads the key from the boot partition, or else the one from an enrollment earlier in this boot.
pub fn load_identity() -> Result<Identity> {
    if Path::new(PENDING_KEY_PATH).exists() {
        install_pending_key().unwrap_or_else(|error| log::warn!("cannot complete a key replacement: {error:#}"));
    }
    for base_directory in [paths::BOOT_DIR, paths::RUN_DIR] {
        match &list_key_files(base_directory)[..] {
            [] => {}
            [path] => return Ok(apply_stored_renewal(Identity::load(path)?)),
            [path, ..] => bail!("{} has several keys; leave only this node's", path.with_file_name("").display()),
        }
    }
    bail!("this node has no key, so it is unreachable; flash an image built with `image-build disk --node NAME`")
}

/// The node's name comes from the certificate, so a file may have any name.
fn list_key_files(base_directory: &str) -> Vec<PathBuf> {
    let directory = KeyDirectory::in_cluster_dir(Path::new(base_directory)).nodes_dir();
    let entries = fs::read_dir(&directory).into_iter().flatten().flatten();
    // macOS creates a hidden `._NAME` beside each file that it touches on a FAT partition.
    let visible = entries.filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    visible.map(|entry| entry.path()).filter(|path| path.extension() == Some("pem".as_ref())).collect()
}

/// Whether the node has no key on a boot partition, and so enrolls at each boot.
pub fn is_key_volatile() -> bool {
    list_key_files(paths::BOOT_DIR).is_empty()
}

/// Makes `identity` the only key on the boot partition.
pub fn store_identity(identity: &Identity) -> Result<()> {
    write_atomic(PENDING_KEY_PATH, identity.to_pem(), MODE_PRIVATE)?;
    install_pending_key()
}

fn install_pending_key() -> Result<()> {
    let identity = Identity::load(PENDING_KEY_PATH.as_ref())?;
    let keys = KeyDirectory::in_cluster_dir(Path::new(paths::BOOT_DIR));
    let key_path = keys.node_path(&identity.peer().name);
    write_if_changed(&key_path, identity.to_pem(), MODE_PRIVATE)?;
    remove_temp_files(keys.nodes_dir())?;
    // FAT ignores the case of names.
    let is_other_key = |path: &PathBuf| !path.as_os_str().eq_ignore_ascii_case(&key_path);
    list_key_files(paths::BOOT_DIR).into_iter().filter(is_other_key).try_for_each(fs::remove_file)?;
    nix::unistd::syncfs(File::open(paths::BOOT_DIR)?)?;
    fs::remove_file(PENDING_KEY_PATH)?;
    Ok(File::open(paths::STATE_DIR)?.sync_all()?)
}

/// Replaces the key on the boot partition with `key_file`, which must be for a node of `config` in the same cluster.
pub fn replace_key_file(current: &Identity, key_file: &str, config: &Config) -> Result<()> {
    let replacement = Identity::from_pem(key_file).context("the key file is rejected")?;
    let holder = current.verify_identity(&replacement).context("the key is not valid in this cluster")?;
    let is_member = holder.role == Role::Node && config.find_node(holder.name.as_str()).is_some();
    ensure!(is_member, "{holder} is not a node in the config");
    ensure!(!is_key_volatile(), "this node boots from the network; reboot it, and approve it under its new name");
    store_identity(&replacement)?;
    let _ = fs::remove_file(KeyDirectory::in_cluster_dir(Path::new(paths::RUN_DIR)).node_path(&current.peer().name));
    Ok(())
}

/// Replaces the key on the boot partition with `key_file`, whose root the current root must have endorsed. A netbooted
/// node stores nothing, because it enrolls again at its next boot.
pub fn replace_root(current: &Identity, key_file: &str, endorsement: &str) -> Result<()> {
    let replacement = Identity::from_pem(key_file).context("the key file is rejected")?;
    current
        .verify_endorsed_successor(&replacement, endorsement)
        .context("the key file is not for this node, or this cluster's root has not endorsed its root")?;
    if is_key_volatile() { Ok(()) } else { store_identity(&replacement) }
}

/// Replaces this process with a new `noded`, because every task holds the old identity. Returns only on failure.
pub fn restart_with_stored_identity() -> anyhow::Error {
    // The argument selects the program in the multi-call executable.
    anyhow::Error::from(Command::new("/proc/self/exe").arg0("noded").exec()).context("cannot restart noded")
}

fn validate_renewal(identity: &Identity, chain: &str) -> Result<Identity> {
    let renewed = identity.with_renewed_chain(chain).context("the certificate is rejected")?;
    ensure!(renewed.expiry()? >= identity.expiry()?, "the certificate expires before this node's current one");
    Ok(renewed)
}

/// Ignores a stored renewal that is for a key which has since been replaced.
fn apply_stored_renewal(identity: Identity) -> Identity {
    let chain = fs::read_to_string(RENEWED_CHAIN_PATH).ok();
    chain.and_then(|chain| validate_renewal(&identity, &chain).ok()).unwrap_or(identity)
}

/// Stores a newer certificate for `identity`, and starts using it here and in the other services.
pub fn renew_certificate(identity: &Identity, chain: &str) -> Result<()> {
    let renewed = validate_renewal(identity, chain)?;
    write_if_changed(RENEWED_CHAIN_PATH, chain, MODE_PUBLIC)?;
    identity.replace_with(&renewed)?;
    publish_identity(identity)
}

pub fn check_certificate(identity: &Identity) -> Result<()> {
    let certificate = identity.certificate()?;
    let remaining = certificate.remaining_validity();
    ensure!(
        !remaining.is_zero(),
        "this node's certificate has expired, or its clock is wrong; correct the clock, or renew the key file with \
         `outboard key renew FILE` and copy it to the EFI partition"
    );
    ensure!(
        remaining.as_secs() / (24 * 3600) >= EXPIRY_WARNING_DAYS,
        "this node's certificate expires within {EXPIRY_WARNING_DAYS} days; run `outboard key renew`"
    );
    let is_revoked = identity.revocations().is_any_revoked(&[certificate.fingerprint]);
    ensure!(!is_revoked, "this node's key is revoked; give it a new one");
    Ok(())
}

/// Writes the key file that the other services read.
pub fn publish_identity(identity: &Identity) -> Result<()> {
    let path = KeyDirectory::in_cluster_dir(Path::new(paths::RUN_DIR)).node_path(&identity.peer().name);
    Ok(write_if_changed(path, identity.to_pem(), MODE_PRIVATE)?)
}

/// Writes the revoked keys for the other services. The active config may not list all of them.
pub fn publish_revoked_keys(keys: &BTreeSet<String>) -> Result<()> {
    let path = KeyDirectory::in_cluster_dir(Path::new(paths::RUN_DIR)).revoked_keys_path();
    Ok(write_if_changed(path, format_revoked_keys(keys), MODE_PUBLIC)?)
}
