//! A received request, and the per-thread driver state in which it runs.

use outboard_calls::wire::{RequestHeader, flag};
use outboard_link::MessageBuffer;

use crate::{driver, process::exit_with_error};

pub struct Job {
    pub message: MessageBuffer,
    pub header: RequestHeader,
}

impl Default for Job {
    fn default() -> Self {
        Self { message: outboard_link::new_message_buffer(), header: RequestHeader::default() }
    }
}

impl Job {
    /// Updates `header` from `message`, which stays unrelocated and can still be copied.
    pub fn parse_header(&mut self) {
        self.header = RequestHeader::parse(&self.message).unwrap_or_else(|error| exit_with_error(error));
    }
}

/// The driver's thread-local state on one worker thread.
#[derive(Default)]
pub struct ThreadState {
    capture_mode: u32,
    /// The context of the previous request if it was posted. A posted call never changes the current context.
    known_context: Option<usize>,
}

impl ThreadState {
    /// Gives the calling thread the context and capture mode of the client thread that sent `header`.
    #[inline]
    pub fn apply(&mut self, header: &RequestHeader) {
        if self.known_context != Some(header.context) {
            switch_context(header.context);
        }
        self.known_context = (!header.has_flag(flag::REPLY)).then_some(header.context);
        if self.capture_mode != header.capture_mode() {
            self.capture_mode = header.capture_mode();
            driver::exchange_capture_mode(header.capture_mode());
        }
    }
}

fn switch_context(context: usize) {
    // Setting the null context pops one entry of the context stack, and each created context pushed one.
    while driver::get_current_context().is_ok_and(|current| current != context) {
        if driver::set_current_context(context).is_err() || context != 0 {
            break;
        }
    }
}
