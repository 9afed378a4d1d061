//! The C functions that the driver calls in place of the client's callbacks.
//!
//! Their only user argument is the client's cookie, so they reach the worker's state through a global.

use std::sync::{Arc, OnceLock};

use outboard_calls::{Status, Stream, types::Trampolines};
use zerocopy::IntoBytes;

use crate::{scheduler::Executors, services::Services};

pub const TRAMPOLINES: Trampolines = Trampolines {
    host_function: Some(on_host_function),
    stream_callback: Some(on_stream_callback),
    log: Some(on_log_message),
    notification: Some(on_notification),
};

struct Target {
    services: Arc<Services>,
    executors: Arc<Executors>,
}

static TARGET: OnceLock<Target> = OnceLock::new();

/// Must precede the first request. Later calls have no effect.
pub fn set_target(services: Arc<Services>, executors: Arc<Executors>) {
    TARGET.get_or_init(|| Target { services, executors });
}

extern "C" fn on_host_function(cookie: usize) {
    on_stream_callback(Stream::DEFAULT, Status::SUCCESS, cookie);
}

extern "C" fn on_stream_callback(_: Stream, status: Status, cookie: usize) {
    let Target { services, executors } = TARGET.wait();
    services.callbacks.run_stream_callback(cookie, status, || executors.read_ahead());
}

unsafe extern "C" fn on_log_message(cookie: usize, level: u32, message: *const u8, len: usize) {
    // SAFETY: the driver passes a message of `len` bytes.
    let message = unsafe { std::slice::from_raw_parts(message, len) };
    TARGET.wait().services.callbacks.notify_listener(cookie, level as usize, message);
}

unsafe extern "C" fn on_notification(info: *const [u64; 2], cookie: usize, handle: usize) {
    // SAFETY: the driver passes a complete `CUasyncNotificationInfo`.
    let info = unsafe { &*info };
    TARGET.wait().services.callbacks.notify_listener(cookie, handle, info.as_bytes());
}
