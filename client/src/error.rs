//! The result type of CUDA calls.

use outboard_calls::Status;

/// A value, or the `CUresult` to return to the application.
pub type CudaResult<T = ()> = Result<T, Status>;

/// A `CUptiResult` other than `CUPTI_SUCCESS`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CuptiError(pub u32);

pub type CuptiResult<T = ()> = Result<T, CuptiError>;

impl CuptiError {
    pub const INVALID_PARAMETER: Self = Self(1);
    pub const INVALID_CONTEXT: Self = Self(3);
    pub const INVALID_OPERATION: Self = Self(7);
    pub const MAX_LIMIT_REACHED: Self = Self(12);
    pub const NOT_INITIALIZED: Self = Self(15);
    pub const QUEUE_EMPTY: Self = Self(18);
    pub const INVALID_KIND: Self = Self(21);
    pub const NOT_SUPPORTED: Self = Self(27);
    pub const MULTIPLE_SUBSCRIBERS: Self = Self(39);
    pub const UNKNOWN: Self = Self(999);

    pub fn check(code: u32) -> CuptiResult {
        if code == 0 { Ok(()) } else { Err(Self(code)) }
    }
}

impl From<Status> for CuptiError {
    fn from(status: Status) -> Self {
        match status {
            Status::INVALID_VALUE | Status::INVALID_HANDLE => Self::INVALID_PARAMETER,
            Status::INVALID_CONTEXT | Status::CONTEXT_IS_DESTROYED => Self::INVALID_CONTEXT,
            Status::NOT_SUPPORTED => Self::NOT_SUPPORTED,
            _ => Self::NOT_INITIALIZED,
        }
    }
}
