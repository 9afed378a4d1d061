//! The table of handlers that run in place of a direct driver call.

use outboard_calls::{Call, CallInfo, Status, table::ID_LIMIT, wire::RequestHeader};

use crate::{driver, error::CudaResult, services::Services};

pub type Hook = Box<dyn Fn(&Services, &RequestHeader, *const u8) -> Status + Send + Sync>;

/// Indexed by call id.
///
/// A hook receives a call whose pointers refer to the relocated request, with the lengths that the call table gives
/// them. Any other address in it comes from the client, which is trusted with this process.
pub struct HookTable(Vec<Option<Hook>>);

impl HookTable {
    pub fn new() -> Self {
        Self(std::iter::repeat_with(|| None).take(ID_LIMIT).collect())
    }

    /// Registers `hook` for the driver call `C`, unless the loaded driver lacks that call.
    pub fn intercept<C: Call>(&mut self, hook: impl Fn(&Services, C) -> CudaResult + Send + Sync + 'static) {
        self.intercept_with_header(move |services, _, call| hook(services, call));
    }

    /// Like [`Self::intercept`], for a hook that reads the request's header.
    pub fn intercept_with_header<C: Call>(
        &mut self,
        hook: impl Fn(&Services, &RequestHeader, C) -> CudaResult + Send + Sync + 'static,
    ) {
        if driver::is_implemented(C::INFO) {
            self.register(hook);
        }
    }

    /// Registers `hook` for the call `C` unconditionally.
    pub fn register<C: Call>(
        &mut self,
        hook: impl Fn(&Services, &RequestHeader, C) -> CudaResult + Send + Sync + 'static,
    ) {
        let hook = move |services: &Services, header: &RequestHeader, arguments: *const u8| {
            // SAFETY: `invoke` passes the arguments of the call whose id indexes this hook.
            hook(services, header, unsafe { arguments.cast::<C>().read() }).into()
        };
        let previous = self.0[usize::from(C::INFO.id)].replace(Box::new(hook));
        assert!(previous.is_none(), "{} has two hooks", C::INFO.symbol());
    }

    /// Replaces the hook for the call that `info` describes with the one that `wrap` builds from it. A call without a
    /// hook gets one that runs the driver function. Does nothing if it has neither.
    pub fn wrap_hook(&mut self, info: &'static CallInfo, wrap: impl FnOnce(Hook) -> Hook) {
        let call_driver = || -> Hook {
            // SAFETY: `invoke` passes the arguments of the call whose id indexes this hook.
            Box::new(move |_, _, arguments| unsafe { driver::invoke(info, arguments) }.unwrap_or(Status::NOT_SUPPORTED))
        };
        let entry = &mut self.0[usize::from(info.id)];
        *entry = entry.take().or_else(|| driver::is_implemented(info).then(call_driver)).map(wrap);
    }

    /// Registers `hook` for the call `C`, in front of any existing one, which its last parameter runs.
    pub fn wrap<C: Call>(
        &mut self,
        hook: impl Fn(&Services, C, &dyn Fn(C) -> CudaResult) -> CudaResult + Send + Sync + 'static,
    ) {
        self.wrap_hook(C::INFO, |inner| {
            Box::new(move |services, header, arguments| {
                let run_inner = |call: C| inner(services, header, (&raw const call).cast()).into_result();
                // SAFETY: `invoke` passes the arguments of the call whose id indexes this hook.
                hook(services, unsafe { arguments.cast::<C>().read() }, &run_inner).into()
            })
        });
    }

    /// Runs the call's hook or its driver function. Returns `None` if it has neither.
    ///
    /// # Safety
    /// See [`driver::invoke`].
    #[inline]
    pub unsafe fn invoke(
        &self,
        services: &Services,
        header: &RequestHeader,
        info: &CallInfo,
        arguments: *const u8,
    ) -> Option<Status> {
        match &self.0[usize::from(info.id)] {
            Some(hook) => Some(hook(services, header, arguments)),
            // SAFETY: guaranteed by the caller.
            None => unsafe { driver::invoke(info, arguments) },
        }
    }
}
