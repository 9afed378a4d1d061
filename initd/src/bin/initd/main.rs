//! PID 1 of an Outboard node: it mounts, reaps, supervises, pings the watchdog and powers off.
//!
//! The kernel starts it in the initrd. [`early`] finds the root image and switches to it, and [`event_loop`] then runs
//! until the machine stops. The executable stays in memory, so a failing disk cannot crash it.

mod cpu_latency;
mod disk;
mod early;
mod esp;
mod event;
mod event_loop;
mod kmsg;
mod mounts;
mod power;
mod processes;
mod sockets;
mod starvation;
mod storage;
mod supervisor;
mod threads;
mod trial;
mod verity;
mod watchdog;
mod wipe;

use std::{panic, process::ExitCode, thread, time::Duration};

use anyhow::Result;
use nix::sys::{
    reboot::RebootMode,
    signal::{SigSet, Signal},
};

/// Leaves time to read the console, and slows the reboot loop of a machine that cannot boot.
const REBOOT_DELAY: Duration = Duration::from_secs(10);

fn main() -> ExitCode {
    if std::process::id() != 1 {
        eprintln!("initd is PID 1 of an Outboard image, and only the kernel starts it. See `image-build --help`.");
        return ExitCode::FAILURE;
    }
    kmsg::install_logger();
    // If PID 1 exits, the kernel panics without syncing the disks, so every failure ends in an orderly reboot. The
    // reboot also makes the boot loader fall back from a trial boot.
    let mode = panic::catch_unwind(boot).unwrap_or_else(|_| Err(anyhow::anyhow!("initd panicked")));
    power::halt(mode.unwrap_or_else(|error| {
        power::kill_all_processes();
        log::error!("cannot boot: {error:#}; rebooting in {} s", REBOOT_DELAY.as_secs());
        thread::sleep(REBOOT_DELAY);
        RebootMode::RB_AUTOBOOT
    }))
}

fn boot() -> Result<RebootMode> {
    // Before any thread starts, so that they all inherit the mask.
    let signals = SigSet::from_iter([Signal::SIGCHLD, Signal::SIGINT]);
    signals.thread_block()?;
    let (disk, initrd) = early::enter_root()?;
    mounts::mount_runtime_filesystems()?;
    storage::mount_storage(disk)?;
    let _latency_limit = cpu_latency::limit_wake_latency().inspect_err(|error| log::warn!("{error:#}"));
    event_loop::run(signals, initrd)
}
