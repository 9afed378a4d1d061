//! Runs the program as a child process, and forwards signals to it.

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitCode, ExitStatus};

use anyhow::Result;
use nix::libc;
use nix::sys::prctl::{set_dumpable, set_pdeathsig};
use nix::sys::signal::Signal::{SIGCHLD, SIGKILL};
use nix::sys::signal::{SigHandler, SigSet, Signal, kill, raise, signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;

use crate::gpu::keepalive::{JOB_SIGNALS, KeepaliveProcess};

/// Runs `command` until it exits, and then releases the leases of `keepalive`.
/// The program is killed if this process dies first.
pub fn supervise_program(command: &mut Command, mut keepalive: Option<KeepaliveProcess>) -> Result<ExitStatus> {
    let signal_set = SigSet::from_iter(JOB_SIGNALS) | SIGCHLD;
    signal_set.thread_block()?;
    let signal_fd = SignalFd::with_flags(&signal_set, SfdFlags::SFD_CLOEXEC)?;
    // SAFETY: both calls are async-signal-safe.
    unsafe { command.pre_exec(move || Ok(signal_set.thread_unblock().and_then(|()| set_pdeathsig(SIGKILL))?)) };
    let mut child = command.spawn()?;
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        keepalive.iter_mut().for_each(KeepaliveProcess::restart_if_killed);
        // Forward only what a process sent. The terminal signals the whole process group, including the program.
        if let Some(info) = signal_fd.read_signal()?.filter(|info| info.ssi_code <= libc::SI_USER) {
            kill(Pid::from_raw(child.id().cast_signed()), Signal::try_from(info.ssi_signo.cast_signed())?)?;
        }
    }
}

/// Exits as the program did. If a signal killed the program, it kills this process too: a shell ends a loop or a script
/// after Ctrl-C only if its child died from `SIGINT`.
pub fn propagate_exit_status(status: ExitStatus) -> ExitCode {
    if let Some(number) = status.signal().and_then(|number| Signal::try_from(number).ok()) {
        // A core dump of this process would overwrite the program's.
        let _ = set_dumpable(false);
        // SAFETY: the default disposition installs no handler.
        let _ = unsafe { signal(number, SigHandler::SigDfl) };
        let _ = SigSet::from(number).thread_unblock().and_then(|()| raise(number));
    }
    crate::runtime::exit_code_from_status(status)
}
