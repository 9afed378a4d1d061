//! Result types.

use outboard_calls::Status;
use outboard_protocol::Refusal;

/// The result of a CUDA or NVML call.
pub type CudaResult<T = ()> = Result<T, Status>;

/// Builds the error that a client's `cuInit` returns as `status` and logs as `reason`.
pub fn new_refusal(status: Status, reason: impl Into<String>) -> Refusal {
    Refusal::new(status.0, reason)
}
