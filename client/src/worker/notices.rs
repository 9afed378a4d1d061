//! The effects of the worker's messages that answer no request.

use outboard_calls::{Status, wire::WorkerMessage};

use crate::state::{captures::CaptureRegistry, contexts::ContextRegistry};

/// Records that the posted call in `message` failed. Returns whether the native call would have returned the error
/// itself, and it is the first in its context.
pub fn record_posted_failure(contexts: &ContextRegistry, captures: &CaptureRegistry, message: &WorkerMessage) -> bool {
    captures.mark_failed_call();
    // Another thread's call has just invalidated the capture, and ending it reports that.
    let context = contexts.get(message.subject).filter(|_| message.status != Status::CAPTURE_INVALIDATED);
    // After a GPU fault every call fails natively too.
    context.is_some_and(|context| context.set_sticky_error(message.status)) && !message.status.is_sticky()
}

/// Prints through C stdio, as the driver would, so that `text` stays in order with the application's own output.
pub fn print_driver_output(descriptor: usize, text: &[u8]) {
    unsafe extern "C" {
        static mut stdout: *mut libc::FILE;
        static mut stderr: *mut libc::FILE;
        fn ftrylockfile(stream: *mut libc::FILE) -> i32;
        fn funlockfile(stream: *mut libc::FILE);
    }
    // SAFETY: the C library keeps both streams valid.
    unsafe {
        let stream = if descriptor == 1 { stdout } else { stderr };
        // The holder of the lock may be waiting for a page, which this thread has to receive.
        if ftrylockfile(stream) != 0 {
            libc::write(if descriptor == 1 { 1 } else { 2 }, text.as_ptr().cast(), text.len());
            return;
        }
        libc::fwrite(text.as_ptr().cast(), 1, text.len(), stream);
        libc::fflush(stream);
        funlockfile(stream);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns whether each of two failures with `status` is reported, and whether their context is healthy afterwards.
    fn fail_twice(status: Status) -> ([bool; 2], bool) {
        let (contexts, captures) = (ContextRegistry::new(0), CaptureRegistry::default());
        let context = contexts.register(0x10, 0, false);
        let message = WorkerMessage { status, subject: context.handle, ..WorkerMessage::default() };
        let reported = [(); 2].map(|()| record_posted_failure(&contexts, &captures, &message));
        assert!(!captures.are_all_valid());
        (reported, context.is_healthy())
    }

    #[test]
    fn first_failure_is_reported() {
        assert_eq!(fail_twice(Status::INVALID_VALUE), ([true, false], false));
    }

    #[test]
    fn gpu_fault_is_not_reported() {
        assert_eq!(fail_twice(Status::ILLEGAL_ADDRESS), ([false, false], false));
    }

    #[test]
    fn invalidated_capture_leaves_the_context_healthy() {
        assert_eq!(fail_twice(Status::CAPTURE_INVALIDATED), ([false, false], true));
    }
}
