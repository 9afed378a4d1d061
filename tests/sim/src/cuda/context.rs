//! Contexts, and each thread's context stack.

use super::stream::PRIORITIES;
use crate::abi::{Handle, Out};
use crate::attributes::{MULTIPROCESSORS, THREADS_PER_MULTIPROCESSOR};
use crate::error::*;
use crate::kernels::list_globals;
use crate::machine::{MemoryCharge, get_device};
use crate::queue::{Fence, synchronize_fences};
use crate::state::*;

/// The device memory that a context takes. NVIDIA's take about 500 MiB.
const CONTEXT_MEMORY_BYTES: usize = 16 << 20;
pub const CONTEXT_FLAG_MASK: u32 = 0xff;
/// By `CUlimit`: stack, printf buffer, heap, sync depth, pending launches, L2 fetch granularity, persisting L2.
const DEFAULT_LIMITS: [usize; 7] = [1024, 8_650_752, 8 << 20, 2, 2048, 64, 0];

impl Driver {
    /// Also accepts an inactive primary context.
    fn get_context_device(&self, handle: Handle) -> Result<i32> {
        let device = self.contexts.get(&handle).map(|context| context.device);
        device.or_else(|| find_primary_context_device(handle)).ok_or(INVALID_CONTEXT)
    }

    pub fn create_context(&mut self, handle: Handle, device: i32, flags: u32) -> Status {
        let (id, _base_memory) =
            (self.create_handle(), Some(MemoryCharge::new(get_device(device)?, CONTEXT_MEMORY_BYTES)?));
        self.contexts
            .insert(handle, Context { id, device, _base_memory, flags, limits: DEFAULT_LIMITS, ..Context::default() });
        let globals = list_globals().map(|global| self.allocate_memory(handle, global.bytes, MemoryKind::Device));
        let globals = globals.collect::<Result<_>>().inspect_err(|_| _ = self.contexts.remove(&handle))?;
        self.get_context(handle)?.globals = globals;
        Ok(())
    }
}

fn with_current_context<T>(action: impl FnOnce(&mut Context) -> T) -> Result<T> {
    let mut driver = lock_driver()?;
    let handle = driver.resolve_context(0)?;
    Ok(action(driver.get_context(handle)?))
}

pub fn destroy_context(mut driver: DriverGuard, handle: Handle) {
    let fences = driver.create_context_fences(handle);
    driver.contexts.remove(&handle);
    driver.streams.retain(|_, stream| stream.context != handle);
    driver.events.retain(|_, event| event.context != handle);
    let Driver { captures, streams, .. } = &mut *driver;
    captures.retain(|_, capture| streams.contains_key(&capture.origin_stream));
    driver.unload_modules(|module| module.context == handle);
    let allocations: Vec<_> = driver.allocations.extract_if(.., |_, allocation| allocation.context == handle).collect();
    drop(driver);
    // Pending work may still use the allocations.
    fences.iter().for_each(Fence::wait);
    drop(allocations);
}

fn synchronize_context(handle: Handle) -> Status {
    let mut driver = lock_driver()?;
    let handle = driver.resolve_context(handle)?;
    driver.get_context(handle)?.sticky_error.check()?;
    driver.reject_context_captures(handle)?;
    let fences = driver.create_context_fences(handle);
    drop(driver);
    synchronize_fences(&fences)
}

fn write_context_device(device: Out<i32>, context: Handle) -> Status {
    let driver = lock_driver()?;
    device.set(driver.get_context_device(if context == 0 {
        peek_context_stack().ok_or(INVALID_CONTEXT)?
    } else {
        context
    })?)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxCreate_v4(
    context: Out<Handle>,
    parameters: Option<&[usize; 3]>,
    flags: u32,
    device: i32,
) -> Status {
    check_device(device)?.check_health(DEVICE_UNAVAILABLE)?;
    let mut driver = lock_driver_for_device(device)?;
    require(flags & !CONTEXT_FLAG_MASK == 0, INVALID_VALUE)?;
    require(parameters.is_none_or(|&[affinity, _, graphics]| affinity == 0 && graphics == 0), NOT_SUPPORTED)?;
    let handle = driver.create_handle();
    context.set(handle)?;
    driver.create_context(handle, device, flags)?;
    CONTEXT_STACK.with_borrow_mut(|stack| stack.push(handle));
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxDestroy_v2(context: Handle) -> Status {
    let driver = lock_driver()?;
    require(find_primary_context_device(context).is_none() && driver.contexts.contains_key(&context), INVALID_CONTEXT)?;
    CONTEXT_STACK.with_borrow_mut(|stack| stack.pop_if(|top| *top == context));
    destroy_context(driver, context);
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxPushCurrent_v2(context: Handle) -> Status {
    lock_driver()?.get_context_device(context)?;
    CONTEXT_STACK.with_borrow_mut(|stack| stack.push(context));
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxPopCurrent_v2(context: Out<Handle>) -> Status {
    check_device(0)?;
    context.set_if_non_null(CONTEXT_STACK.with_borrow_mut(Vec::pop).ok_or(INVALID_CONTEXT)?);
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxSetCurrent(context: Handle) -> Status {
    let replacement = (context != 0).then_some(context);
    lock_driver().and_then(|driver| replacement.map(|context| driver.get_context_device(context)).transpose())?;
    CONTEXT_STACK.with_borrow_mut(|stack| {
        stack.pop();
        stack.extend(replacement);
    });
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxGetCurrent(context: Out<Handle>) -> Status {
    check_device(0)?;
    context.set(peek_context_stack().unwrap_or(0))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxGetDevice(device: Out<i32>) -> Status {
    write_context_device(device, 0)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxGetDevice_v2(device: Out<i32>, context: Handle) -> Status {
    write_context_device(device, context)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxSynchronize() -> Status {
    synchronize_context(0)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxSynchronize_v2(context: Handle) -> Status {
    synchronize_context(context)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxGetId(context: Handle, id: Out<usize>) -> Status {
    let mut driver = lock_driver()?;
    let handle = driver.resolve_context(context)?;
    id.set(driver.get_context(handle)?.id)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxGetApiVersion(context: Handle, version: Out<u32>) -> Status {
    lock_driver()?.resolve_context(context)?;
    version.set(3020)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxGetFlags(flags: Out<u32>) -> Status {
    flags.set(with_current_context(|context| context.flags)?)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxGetLimit(value: Out<usize>, limit: u32) -> Status {
    value.set(with_current_context(|context| context.limits.get(limit as usize).copied())?.ok_or(UNSUPPORTED_LIMIT)?)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxSetLimit(limit: u32, value: usize) -> Status {
    with_current_context(|context| {
        if limit == 0 {
            let thread_count = (MULTIPROCESSORS * THREADS_PER_MULTIPROCESSOR).unsigned_abs() as usize;
            let bytes = value.saturating_sub(DEFAULT_LIMITS[0]).saturating_mul(thread_count);
            context.stack_memory = Some(MemoryCharge::new(get_device(context.device)?, bytes)?);
        }
        context.limits.get_mut(limit as usize).map(|slot| *slot = value).ok_or(UNSUPPORTED_LIMIT)
    })?
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxGetCacheConfig(config: Out<u32>) -> Status {
    config.set(with_current_context(|context| context.cache_config)?)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxSetCacheConfig(config: u32) -> Status {
    require(config <= 3, INVALID_VALUE)?;
    with_current_context(|context| context.cache_config = config)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxGetStreamPriorityRange(least: Out<i32>, greatest: Out<i32>) -> Status {
    lock_driver()?.resolve_context(0)?;
    least.set_if_non_null(*PRIORITIES.end());
    greatest.set_if_non_null(*PRIORITIES.start());
    Ok(())
}
