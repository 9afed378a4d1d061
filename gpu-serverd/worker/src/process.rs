//! Starts threads, reads the machine's free memory, and terminates the process.

use std::{fmt::Display, thread};

use outboard_link::LinkError;

/// The driver's compilers recurse deeply and expect a stack as large as a main thread's.
const STACK_BYTES: usize = 16 << 20;

/// Starts a thread that may call the driver. Terminates the process on failure.
pub fn spawn_thread<T: Send + 'static>(name: &str, run: impl FnOnce() -> T + Send + 'static) -> thread::JoinHandle<T> {
    let builder = thread::Builder::new().name(name.into()).stack_size(STACK_BYTES);
    builder.spawn(run).unwrap_or_else(|error| exit_with_error(format_args!("cannot start thread {name}: {error}")))
}

/// Terminates the process. A link that the client closed is a normal exit.
pub fn exit_on_link_error(error: &LinkError) -> ! {
    if matches!(error, LinkError::Closed) { exit_immediately(0) } else { exit_with_error(error) }
}

/// Logs `cause` and terminates the process. Other clients have their own workers and are unaffected.
pub fn exit_with_error(cause: impl Display) -> ! {
    log::warn!("closing the connection: {cause}");
    exit_immediately(1)
}

/// Exits without running the driver's destructors, which would join its threads.
pub fn exit_immediately(code: i32) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(code) }
}

/// Reads only `MemAvailable`, because sandboxed kernels omit fields that a full parser requires.
pub fn read_available_kibibytes() -> Option<usize> {
    let meminfo = std::fs::read_to_string("/proc/meminfo").ok()?;
    meminfo.lines().find_map(|line| line.strip_prefix("MemAvailable:")?.trim_end_matches("kB").trim().parse().ok())
}
