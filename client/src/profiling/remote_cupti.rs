//! The CUPTI library in one worker.

use std::ffi::CStr;

use outboard_calls::{
    CStrPtr, Out, Raw,
    activity::{self, Record, domain},
    slot,
    table::{outboardCallCupti, outboardListCallbackNames, outboardLoadCupti, outboardTakeActivity},
    wire::MAX_INLINE_BYTES,
};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::{
    call::{call_context::CallContext, remote},
    error::{CudaResult, CuptiError, CuptiResult},
    profiling::clock::ClockSample,
    state::timeline::read_monotonic_clock,
};

/// Each worker numbers its contexts from 1, so the application's context IDs hold the worker's index from this bit on.
const WORKER_INDEX_SHIFT: u32 = 24;

pub enum Argument<'a> {
    Value(usize),
    /// A pointer to these bytes, which the function may read and write.
    Buffer(&'a mut [u8]),
}

/// Calls the function `name` in the worker of `cx`, after all requests that were posted before.
pub fn call_function<const COUNT: usize>(cx: &CallContext, name: &CStr, arguments: [Argument; COUNT]) -> CuptiResult {
    let (mut result, first, second, third, fourth) = (0, Raw::NULL, Raw::NULL, Raw::NULL, Raw::NULL);
    let call =
        outboardCallCupti { name: CStrPtr(name.as_ptr()), result: (&mut result).into(), first, second, third, fourth };
    // SAFETY: every pointer refers to an argument or a local.
    unsafe {
        let mut request = cx.build_request(call)?.without_pointer_scan().with_relaxed_capture().ignore_deferred_error();
        for (slot, argument) in (slot!(outboardCallCupti, first)..).step_by(size_of::<usize>()).zip(arguments) {
            match argument {
                Argument::Value(value) => request.frame.set(slot, value),
                Argument::Buffer(bytes) => _ = request.frame.add_in_out(slot, bytes.as_mut_ptr(), bytes.len())?,
            }
        }
        cx.wait(request)?;
    }
    CuptiError::check(result)
}

/// Calls the function `name`, whose last argument receives an integer of at most 8 bytes, and returns that.
pub fn query_integer<const COUNT: usize>(cx: &CallContext, name: &CStr, inputs: [usize; COUNT]) -> CuptiResult<u64> {
    let mut output = [0; 8];
    let mut arguments: [Argument; 4] =
        std::array::from_fn(|index| Argument::Value(inputs.get(index).copied().unwrap_or(0)));
    arguments[COUNT] = Argument::Buffer(&mut output);
    call_function(cx, name, arguments).map(|()| u64::from_le_bytes(output))
}

/// Converts a context ID of the worker of `cx` to the application's.
pub fn convert_context_id(cx: &CallContext, context_id: u32) -> u32 {
    context_id | u32::try_from(cx.worker.index).unwrap_or(0) << WORKER_INDEX_SHIFT
}

/// Returns the name of each callback ID of an API domain. They are never freed.
pub fn list_callback_names(cx: &CallContext, domain: u32) -> CudaResult<Vec<&'static CStr>> {
    let names = vec![0; MAX_INLINE_BYTES].leak();
    // SAFETY: the output has that capacity.
    unsafe { cx.call(outboardListCallbackNames { domain, names: Out(names.as_mut_ptr()), capacity: names.len() }) }?;
    let terminated_names = names.split_inclusive(|&byte| byte == 0).take(activity::CALLBACK_ID_LIMIT as usize);
    Ok(terminated_names.map(|name| CStr::from_bytes_with_nul(name).unwrap_or_default()).collect())
}

fn sample_clock(cx: &CallContext) -> CuptiResult<ClockSample> {
    ClockSample::measure(|| query_integer(cx, c"cuptiGetTimestamp", []), read_monotonic_clock)
}

pub struct RemoteCupti {
    subscriber: usize,
    first_clock_sample: ClockSample,
    /// The address of this process's copy of each string, such as a kernel's name, by its address in the worker.
    strings: Mutex<FxHashMap<usize, usize>>,
}

impl RemoteCupti {
    /// Loads the library whose file holds `image` into the worker of `cx`.
    pub fn load(cx: &CallContext, image: &[u8]) -> CuptiResult<Self> {
        let (uploaded, mut subscriber) = (remote::upload_bytes(cx, image)?, 0);
        let (image, len, output) = (uploaded.address, image.len(), (&mut subscriber).into());
        // SAFETY: both pointers are to locals.
        CuptiError::check(unsafe { cx.query(|result| outboardLoadCupti { image, len, subscriber: output, result }) }?)?;
        Ok(Self { subscriber, first_clock_sample: sample_clock(cx)?, strings: Mutex::default() })
    }

    /// Starts or stops attributing the worker's driver calls to the application's.
    pub fn set_correlation(&self, cx: &CallContext, is_enabled: bool) -> CuptiResult {
        let arguments = [is_enabled.into(), self.subscriber, domain::DRIVER_API as usize];
        call_function(cx, c"cuptiEnableDomain", arguments.map(Argument::Value))
    }

    pub fn set_resource_callback(&self, cx: &CallContext, callback_id: u32, is_enabled: bool) -> CuptiResult {
        let arguments = [is_enabled.into(), self.subscriber, domain::RESOURCE as usize, callback_id as usize];
        call_function(cx, c"cuptiEnableCallback", arguments.map(Argument::Value))
    }

    /// Returns the address of a permanent copy of the string at `address` in the worker.
    pub fn copy_string(&self, cx: &CallContext, address: usize) -> CudaResult<usize> {
        if let Some(&copy) = self.strings.lock().get(&address) {
            return Ok(copy);
        }
        // SAFETY: the address came from the driver or from CUPTI.
        let copy = unsafe { remote::read_string(cx, address) }?;
        self.strings.lock().insert(address, copy);
        Ok(copy)
    }

    /// Flushes if there are `flush_flags`, and returns the records of the completed buffers with this process's clock, IDs
    /// and addresses. Two calls must not overlap.
    pub fn take_records(&self, cx: &CallContext, flush_flags: Option<u32>) -> CuptiResult<Vec<u8>> {
        if let Some(flags) = flush_flags {
            call_function(cx, c"cuptiActivityFlushAll", [Argument::Value(flags as usize)])?;
        }
        let mut location = [0; 2];
        // SAFETY: the only pointer is to a local, and the worker keeps the records until the next such call.
        let mut records = unsafe {
            let request = cx.build_request(outboardTakeActivity { records: (&mut location).into() })?;
            cx.wait(request.with_relaxed_capture().ignore_deferred_error())?;
            remote::read_array(cx, location[0], location[1])?
        };
        if !records.is_empty() {
            let clock_sample = sample_clock(cx)?;
            for mut record in activity::iter_records(&mut records) {
                record.convert_timestamps(|timestamp| self.first_clock_sample.interpolate(clock_sample, timestamp));
                self.convert_identifiers(cx, &mut record)?;
            }
        }
        Ok(records)
    }

    fn convert_identifiers(&self, cx: &CallContext, record: &mut Record) -> CudaResult {
        let Some(layout) = activity::find_layout(record.kind()) else { return Ok(()) };
        let convert_device =
            |device| cx.workers.devices.to_application_ordinal(cx.worker.index, device).unwrap_or(device);
        layout.devices.iter().for_each(|&offset| record.update(offset, convert_device));
        layout.contexts.iter().for_each(|&offset| record.update(offset, |id| convert_context_id(cx, id)));
        layout.pointers.iter().for_each(|&offset| record.update(offset, |_: usize| 0));
        if let Some(offset) = layout.kernel_name.filter(|&offset| record.get::<usize>(offset) != 0) {
            let name = self.copy_string(cx, record.get(offset))?;
            record.update(offset, |_| name);
        }
        Ok(())
    }
}
