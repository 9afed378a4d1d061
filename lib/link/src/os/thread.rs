//! Background threads inside another program's process.

use std::{io, thread::JoinHandle};

use nix::sys::signal::{SigSet, SigmaskHow, Signal};

/// Starts a thread with all asynchronous signals blocked, so that it never receives a signal meant for the program.
pub fn spawn_thread(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    let mut blocked = SigSet::all();
    for fault in [Signal::SIGBUS, Signal::SIGFPE, Signal::SIGILL, Signal::SIGSEGV] {
        blocked.remove(fault);
    }
    let previous_mask = blocked.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let thread = std::thread::Builder::new().name(name.into()).spawn(body);
    previous_mask.thread_set_mask()?;
    thread
}
