//! Forwards what the driver prints, such as a kernel's `printf` and `assert` output, to the client.

use std::{
    ffi::{c_char, c_void},
    sync::Arc,
};

use outboard_calls::wire::{MAX_INLINE_BYTES, WorkerMessage, notice};
use outboard_link::FlushMode;

use crate::connection::Connection;

/// glibc's `cookie_io_functions_t`. The unused functions are null.
#[repr(C)]
struct CookieFunctions {
    read: usize,
    write: unsafe extern "C" fn(cookie: *mut c_void, bytes: *const u8, len: usize) -> isize,
    seek: usize,
    close: usize,
}

unsafe extern "C" {
    static mut stdout: *mut libc::FILE;
    static mut stderr: *mut libc::FILE;
    fn fopencookie(cookie: *mut c_void, mode: *const c_char, functions: CookieFunctions) -> *mut libc::FILE;
}

/// The cookie of one redirected stream.
struct OutputForwarder {
    connection: Arc<Connection>,
    /// The client's file descriptor that receives the output.
    client_fd: usize,
}

unsafe extern "C" fn write_output(cookie: *mut c_void, bytes: *const u8, len: usize) -> isize {
    // SAFETY: `cookie` is a leaked `OutputForwarder`, and glibc passes a buffer of `len` bytes.
    let (forwarder, output) = unsafe { (&*cookie.cast::<OutputForwarder>(), std::slice::from_raw_parts(bytes, len)) };
    for chunk in output.chunks(MAX_INLINE_BYTES) {
        let header = WorkerMessage { kind: notice::OUTPUT, subject: forwarder.client_fd, ..WorkerMessage::default() };
        forwarder.connection.send(header, chunk, FlushMode::Immediate);
    }
    len.cast_signed()
}

/// Replaces glibc's `stdout` and `stderr`, which it documents as assignable variables. The new streams are unbuffered,
/// so output is sent before the reply to the call that printed it.
///
/// # Safety
/// No other thread is using either stream.
pub unsafe fn redirect_stdio(connection: &Arc<Connection>) {
    for (stream, client_fd) in [(&raw mut stdout, 1), (&raw mut stderr, 2)] {
        let cookie = Box::into_raw(Box::new(OutputForwarder { connection: connection.clone(), client_fd }));
        let functions = CookieFunctions { read: 0, write: write_output, seek: 0, close: 0 };
        // SAFETY: `cookie` is never freed, and the caller guarantees exclusive access to `stream`.
        unsafe {
            let file = fopencookie(cookie.cast(), c"w".as_ptr(), functions);
            if !file.is_null() {
                libc::setvbuf(file, std::ptr::null_mut(), libc::_IONBF, 0);
                *stream = file;
            }
        }
    }
}
