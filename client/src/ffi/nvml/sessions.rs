//! NVML's connections, one for each worker assignment.
//!
//! Different workers may return equal handles, so the application's handles carry the worker index in their top byte.

use outboard_calls::types::Handle;
use outboard_link::AddressWindow;
use outboard_protocol::handshake::Library;
use outboard_session::{Session, WorkerAssignment};
use parking_lot::Mutex;

use crate::ffi::{
    globals::CONNECTOR,
    nvml::errors::{NvmlError, NvmlResult},
};

const WORKER_INDEX_SHIFT: u32 = 56;

static SESSIONS: Mutex<Vec<&Session>> = Mutex::new(Vec::new());

fn find_assignments() -> NvmlResult<&'static [WorkerAssignment]> {
    CONNECTOR.worker_assignments().map_err(|_| NvmlError::DRIVER_NOT_LOADED)
}

/// Opens the connections that this process does not have yet, and returns the number of workers.
pub fn connect_all() -> NvmlResult<usize> {
    let (assignments, mut sessions) = (find_assignments()?, SESSIONS.lock());
    sessions.retain(|session| !session.is_inherited());
    for assignment in &assignments[sessions.len()..] {
        let session = CONNECTOR.open_session(Library::Nvml, assignment, AddressWindow::default(), None);
        sessions.push(session.map_err(|_| NvmlError::DRIVER_NOT_LOADED)?);
    }
    Ok(assignments.len())
}

/// Fails unless NVML has been initialized in this process, as opposed to a parent that forked it.
pub fn get_assignments() -> NvmlResult<&'static [WorkerAssignment]> {
    get_session(0).and_then(|_| find_assignments())
}

pub fn get_session(worker_index: usize) -> NvmlResult<&'static Session> {
    SESSIONS.lock().get(worker_index).copied().filter(|session| !session.is_inherited()).ok_or(NvmlError::UNINITIALIZED)
}

/// Converts a handle of worker `worker_index` to the application's handle.
pub fn tag_handle(worker_index: usize, handle: Handle) -> Handle {
    handle | worker_index << WORKER_INDEX_SHIFT
}

/// Splits the application's `handle` into the worker index and that worker's handle.
pub fn untag_handle(handle: Handle) -> (usize, Handle) {
    (handle >> WORKER_INDEX_SHIFT, handle & ((1 << WORKER_INDEX_SHIFT) - 1))
}
