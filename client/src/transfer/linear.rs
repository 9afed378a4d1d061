//! The driver's requests for a copy of contiguous bytes.

use outboard_calls::{Stream, table::*, wire::flag};

use crate::{call::call_context::CallContext, error::CudaResult, rpc::request::Request};

/// The call that the application made. It determines which ends may be host memory, and which errors the driver returns.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MemcpyKind {
    Unified,
    HostToDevice,
    DeviceToHost,
    DeviceToDevice,
}

#[derive(Clone, Copy)]
pub struct Memcpy1D {
    pub kind: MemcpyKind,
    pub to: usize,
    pub from: usize,
    pub len: usize,
    pub stream: Stream,
    /// The call must not return until the host end has been read or written.
    pub is_synchronous: bool,
}

impl Memcpy1D {
    /// Builds the asynchronous copy. All four kinds have the same argument layout.
    #[inline]
    pub unsafe fn build_async_request<'a>(self, cx: &CallContext<'a>) -> CudaResult<Request<'a>> {
        let Self { to, from, len, stream, .. } = self;
        let request = match self.kind {
            MemcpyKind::Unified => cx.build_request(cuMemcpyAsync { to, from, len, stream }),
            MemcpyKind::HostToDevice => cx.build_request(cuMemcpyHtoDAsync_v2 { to, from, len, stream }),
            MemcpyKind::DeviceToHost => cx.build_request(cuMemcpyDtoHAsync_v2 { to, from, len, stream }),
            MemcpyKind::DeviceToDevice => cx.build_request(cuMemcpyDtoDAsync_v2 { to, from, len, stream }),
        };
        Ok(request?.without_pointer_scan())
    }

    /// Builds a copy whose reply comes only after the host end has been read or written.
    pub unsafe fn build_sync_request<'a>(self, cx: &CallContext<'a>) -> CudaResult<Request<'a>> {
        let (Self { to, from, len, .. }, is_legacy) = (self, self.stream == Stream::LEGACY);
        let mut request = match self.kind {
            MemcpyKind::Unified if is_legacy => cx.build_request(cuMemcpy { to, from, len })?,
            MemcpyKind::HostToDevice if is_legacy => cx.build_request(cuMemcpyHtoD_v2 { to, from, len })?,
            MemcpyKind::DeviceToHost if is_legacy => cx.build_request(cuMemcpyDtoH_v2 { to, from, len })?,
            _ => self.build_async_request(cx)?.with_stream_sync(),
        };
        cx.set_stream(&mut request, self.stream);
        Ok(request.with_flags(flag::SYNC).without_pointer_scan())
    }
}
