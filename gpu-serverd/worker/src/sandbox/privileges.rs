//! Drops privileges in two stages: before the driver starts, and after a tenant is assigned.

use std::{os::unix::fs::MetadataExt, path::PathBuf};

use anyhow::{Context, ensure};
use landlock::RulesetStatus;
use nix::{
    sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit},
    unistd::{Gid, Uid, getresuid, seteuid, setgroups, setresgid, setresuid},
};

use super::{filesystem, private_dev, seccomp};

/// The UID of a root-started worker that has no tenant. Tenants' UIDs follow it. Distributions leave this range unused.
const SPARE_UID: u32 = 0x6000_0000;
const TENANT_UID_COUNT: u32 = 0x1000_0000;
/// The fallback in containers whose user namespace maps only 16-bit UIDs.
const NOBODY_UID: u32 = 65534;
/// The limit for all workers of one tenant together.
const MAX_TENANT_THREADS: u64 = 16_384;

/// Restricts file access and switches to [`SPARE_UID`], keeping root as the saved UID for [`seal_sandbox`].
///
/// The process must be single-threaded, because Landlock applies only to the caller and its later threads. If
/// `is_public`, fails unless the worker is unable to read the node's key. With `has_storage`, the worker loses
/// access to the machine's `/dev/shm`.
pub fn enter_sandbox(
    driver_directory: Option<PathBuf>,
    gpu_minors: &[u32],
    is_public: bool,
    has_storage: bool,
) -> anyhow::Result<()> {
    let devices = filesystem::list_allowed_devices(gpu_minors);
    // The client may choose RDMA, which needs locked memory and provider libraries that are inaccessible later.
    outboard_link::rdma::preload_providers();
    let (_, hard_limit) = getrlimit(Resource::RLIMIT_MEMLOCK)?;
    setrlimit(Resource::RLIMIT_MEMLOCK, RLIM_INFINITY, RLIM_INFINITY)
        .or_else(|_| setrlimit(Resource::RLIMIT_MEMLOCK, hard_limit, hard_limit))?;
    // The OOM killer should choose a worker before the daemon.
    let _ = std::fs::write("/proc/self/oom_score_adj", "1000");
    let is_root = Uid::effective().is_root();
    let ruleset = filesystem::build_ruleset(&devices, driver_directory).context("cannot build Landlock's rules")?;
    if has_storage {
        private_dev::replace_dev().context("cannot create a private /dev")?;
    }
    let has_landlock = ruleset.restrict_self().context("cannot apply Landlock")?.ruleset != RulesetStatus::NotEnforced;
    ensure!(
        has_landlock || is_root || !is_public,
        "without Landlock a worker could read the node's key; run gpu-serverd as root, or enable Landlock"
    );
    // A core dump would contain the tenant's data.
    setrlimit(Resource::RLIMIT_CORE, 0, 0)?;
    if is_root {
        // Some machines restrict their GPU device files to one group.
        let groups = devices.iter().filter_map(|device| Some(device.metadata().ok()?.gid()));
        setgroups(&groups.filter(|&group| group != 0).map(Gid::from).collect::<Vec<_>>())?;
        switch_user(SPARE_UID, true).context("cannot switch from root to the spare workers' user")?;
    }
    Ok(())
}

/// Switches permanently to the tenant's UID and applies the seccomp filter. Must precede the first client request.
///
/// All workers of a tenant share a UID, because the driver shares events between processes through files that only
/// their owner can open. `run_as_root` runs first, and only if the worker was started by root.
pub fn seal_sandbox(tenant_digest: &[u8; 64], run_as_root: impl FnOnce()) -> anyhow::Result<()> {
    if getresuid()?.saved.is_root() {
        let uid = SPARE_UID + 1 + u32::from_le_bytes(tenant_digest.as_chunks().0[0]) % TENANT_UID_COUNT;
        seteuid(Uid::from_raw(0))
            .map(|()| run_as_root())
            .and_then(|()| switch_user(uid, false))
            .context("cannot drop root's privileges")?;
        let max_threads = MAX_TENANT_THREADS.min(getrlimit(Resource::RLIMIT_NPROC)?.1);
        setrlimit(Resource::RLIMIT_NPROC, max_threads, max_threads)?;
    }
    seccomp::restrict_system_calls().context("cannot apply seccomp")
}

fn switch_user(uid: u32, keep_saved_root: bool) -> nix::Result<()> {
    let set_ids = |id: u32| {
        setresgid(id.into(), id.into(), id.into())?;
        setresuid(id.into(), id.into(), if keep_saved_root { 0 } else { id }.into())
    };
    set_ids(uid).or_else(|_| set_ids(NOBODY_UID))
}
