//! Sends NVML calls to their worker.

use std::sync::{Arc, LazyLock};

use outboard_calls::{
    Call, CallInfo, Frame, InOut, Role, Status,
    table::{
        nvmlDeviceGetGpuInstancePossiblePlacements, nvmlDeviceGetGpuInstancePossiblePlacements_v2,
        nvmlGpuInstanceGetComputeInstancePossiblePlacements, nvmlShutdown, outboardDiscard,
    },
    types::Handle,
    wire::ARGUMENTS_OFFSET,
};
use outboard_link::AddressWindow;
use outboard_session::{Reply, Session};

use crate::{
    error::CudaResult,
    ffi::nvml::{
        errors::{NvmlError, NvmlResult},
        sessions,
    },
    rpc::spill,
    state::arena::Arena,
};

/// The handler of every call for which the table names none.
pub unsafe fn forward(call: impl Call) -> NvmlResult {
    forward_with(None, call, |_| Ok(()))
}

pub unsafe fn forward_to(worker_index: usize, call: impl Call) -> NvmlResult {
    forward_with(Some(worker_index), call, |_| Ok(()))
}

/// Sends `call` to `worker_index`, or else to the worker of its handles, or else to the first. `pack_raw_arguments`
/// fills in the call's `Raw` pointers.
pub unsafe fn forward_with<C: Call>(
    worker_index: Option<usize>,
    call: C,
    pack_raw_arguments: impl Fn(&mut Frame) -> CudaResult,
) -> NvmlResult {
    encode_and_send(C::INFO, worker_index, &|frame| frame.start(call).and_then(|()| pack_raw_arguments(frame)))
}

#[inline(never)]
unsafe fn encode_and_send(
    info: &CallInfo,
    worker_index: Option<usize>,
    encode: &dyn Fn(&mut Frame) -> CudaResult,
) -> NvmlResult {
    let mut frame = Frame::default();
    encode(&mut frame).map_err(|_| NvmlError::INVALID_ARGUMENT)?;
    send_frame(info, &mut frame, worker_index).inspect_err(|error| log::debug!("{} = {}", info.symbol(), error.0))
}

unsafe fn send_frame(info: &CallInfo, frame: &mut Frame, mut worker_index: Option<usize>) -> NvmlResult {
    let iter_slots = |role| {
        let arguments = info.arguments.iter().filter(move |argument| argument.role == role);
        arguments.map(|argument| ARGUMENTS_OFFSET + usize::from(argument.offset))
    };
    for slot in iter_slots(Role::Object) {
        let (owner_index, handle) = sessions::untag_handle(frame.get(slot));
        if *worker_index.get_or_insert(owner_index) != owner_index {
            return Err(NvmlError::NOT_SUPPORTED);
        }
        frame.set(slot, handle);
    }
    let worker_index = worker_index.unwrap_or(0);
    // NVLink information about a GPU with a masked identity would make NCCL select a transport that it cannot use.
    if sessions::get_assignments()?.get(worker_index).is_some_and(|assignment| assignment.identity_mask.is_active())
        && info.symbol().to_lowercase().contains("nvlink")
    {
        return Err(NvmlError::NOT_SUPPORTED);
    }
    let session = sessions::get_session(worker_index)?;
    let reply = if frame.fits_in_message() { session.send_and_wait(frame) } else { send_spilled(session, frame) };
    let reply = reply.map_err(|_| NvmlError::GPU_IS_LOST)?;
    if reply.is_unsupported {
        return Err(NvmlError::FUNCTION_NOT_FOUND);
    }
    frame.unpack(reply.status, &reply.results)?;
    for output in iter_slots(Role::CreatedObject).filter_map(|slot| frame.get_output_destination(slot)) {
        let handles = std::slice::from_raw_parts_mut(output.cast::<Handle>(), output.len() / size_of::<Handle>());
        handles
            .iter_mut()
            .filter(|handle| **handle != 0)
            .for_each(|handle| *handle = sessions::tag_handle(worker_index, *handle));
    }
    Ok(())
}

#[cold]
fn send_spilled(session: &'static Session, frame: &Frame) -> CudaResult<Reply> {
    /// All NVML workers use the same address window, so one allocator serves them all.
    static ARENA: LazyLock<Arc<Arena>> = LazyLock::new(|| Arena::new(AddressWindow::default()));
    // The pages of each earlier buffer were discarded in its own worker before it was dropped.
    ARENA.reclaim(|_| Ok(()));
    let buffer = ARENA.allocate(frame.size()).ok_or(Status::OUT_OF_MEMORY)?;
    let reply = spill::run_spilled_request(session, frame, &buffer, |mut request| session.send_and_wait(&mut request))?;
    // SAFETY: the call takes no pointers into this process.
    unsafe { session.call(outboardDiscard { address: buffer.address, len: buffer.pages().len() }) }?;
    Ok(reply)
}

pub unsafe fn initialize(call: impl Call) -> NvmlResult {
    (0..sessions::connect_all()?).try_for_each(|worker_index| forward_to(worker_index, call))
}

pub unsafe fn shut_down(call: nvmlShutdown) -> NvmlResult {
    (0..sessions::get_assignments()?.len()).try_for_each(|worker_index| forward_to(worker_index, call))
}

/// Defines handlers that list MIG placements. Their `count` is output-only, so the size of the caller's array is not
/// known until a first call without the array has written it.
macro_rules! define_placement_handlers {
    ($($handler:ident($call:ident);)*) => {$(
        pub unsafe fn $handler(call: $call) -> NvmlResult {
            forward($call { placements: InOut::NULL, ..call }).and_then(|()| forward(call))
        }
    )*};
}

define_placement_handlers! {
    list_gpu_placements_v1(nvmlDeviceGetGpuInstancePossiblePlacements);
    list_gpu_placements(nvmlDeviceGetGpuInstancePossiblePlacements_v2);
    list_compute_placements(nvmlGpuInstanceGetComputeInstancePossiblePlacements);
}
