//! Options for the driver's JIT compiler. Some are buffers and outputs, which a linker keeps using after the call.

use outboard_calls::{Call, In, Status, sys::CUjit_option::*, types::Enum};
use zerocopy::IntoBytes;

use crate::{
    call::{call_context::CallContext, remote},
    error::CudaResult,
    rpc::connection,
    state::{
        library_copies::CompilerSettings,
        modules::{JitLog, JitOptions},
    },
};

/// Far more than the number of distinct options.
const MAX_OPTION_COUNT: u32 = 1024;
const MAX_LOG_BYTES: usize = 16 << 20;

/// Copies `count` options to the worker, from the id array at `local_ids` and the value array at `local_values`.
pub unsafe fn upload_options(
    cx: &CallContext,
    count: u32,
    local_ids: usize,
    local_values: usize,
) -> CudaResult<JitOptions> {
    if count > MAX_OPTION_COUNT {
        return Err(Status::INVALID_VALUE);
    }
    let ids = In(local_ids as *mut Enum).slice(count as usize)?.to_vec();
    let mut values = In(local_values as *mut usize).slice(count as usize)?.to_vec();
    let find_index = |option| ids.iter().position(|&id| id == option as Enum);
    let symbol_lists = [CU_JIT_GLOBAL_SYMBOL_NAMES, CU_JIT_REFERENCED_KERNEL_NAMES, CU_JIT_REFERENCED_VARIABLE_NAMES];
    if symbol_lists.into_iter().filter_map(find_index).any(|index| values[index] != 0) {
        return Err(cx.report_unsupported("a JIT option that lists symbol names", "not implemented"));
    }
    if ids.is_empty() {
        return Ok(JitOptions::default());
    }
    let (mut logs, mut total_len) = (Vec::new(), size_of_val(&values[..]) + size_of_val(&ids[..]));
    for (buffer_option, size_option) in [
        (CU_JIT_INFO_LOG_BUFFER, CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES),
        (CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES),
    ] {
        // The size is an `unsigned int`, so the upper half of its word is undefined.
        let len = find_index(size_option).map_or(0, |index| {
            values[index] = MAX_LOG_BYTES.min(values[index] & u32::MAX as usize);
            values[index]
        });
        if let Some(index) = find_index(buffer_option).filter(|&index| values[index] != 0) {
            logs.push((index, JitLog { local_address: values[index], offset: total_len, len }));
            total_len += len;
        }
    }
    let allocation = cx.allocate_arena(total_len)?;
    logs.iter().for_each(|(index, log)| values[*index] = allocation.address + log.offset);
    connection::write_arena(cx.worker.session, allocation.address, &[values.as_bytes(), ids.as_bytes()].concat())?;
    let logs = logs.into_iter().map(|(_, log)| log).collect();
    Ok(JitOptions { allocation: Some(allocation), ids, values, local_values, logs })
}

/// Returns the options that affect compilation, without the log buffers.
pub fn get_compiler_settings(options: &JitOptions) -> CompilerSettings {
    let log_options = CU_JIT_INFO_LOG_BUFFER as Enum..=CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES as Enum;
    let pairs = options.ids.iter().copied().zip(options.values.iter().copied());
    let (ids, values) = pairs.filter(|(id, _)| !log_options.contains(id)).unzip();
    CompilerSettings { ids, values }
}

/// Copies the output options and logs that the driver wrote to the application. They matter even if the call failed.
pub unsafe fn download_outputs(cx: &CallContext, options: &JitOptions) -> CudaResult {
    let outputs = [
        CU_JIT_THREADS_PER_BLOCK,
        CU_JIT_WALL_TIME,
        CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES,
        CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES,
    ];
    let is_output = |id: &Enum| outputs.iter().any(|&output| output as Enum == *id);
    let Some(allocation) = options.allocation.as_ref().filter(|_| options.ids.iter().any(is_output)) else {
        return Ok(());
    };
    let bytes = remote::read_array::<u8>(cx, allocation.address, allocation.len)?;
    for (index, _) in options.ids.iter().enumerate().filter(|(_, id)| is_output(id)) {
        (options.local_values as *mut [u8; 8]).add(index).write(bytes.as_chunks().0[index]);
    }
    for log in &options.logs {
        let text = &bytes[log.offset..][..log.len];
        let len = text.iter().position(|&byte| byte == 0).map_or(log.len, |end| end + 1);
        (log.local_address as *mut u8).copy_from_nonoverlapping(text.as_ptr(), len);
    }
    Ok(())
}

/// Makes `call`, which uses `options`, and downloads their outputs whether or not it succeeds.
pub unsafe fn call_with_options(cx: &CallContext, options: &JitOptions, call: impl Call) -> CudaResult {
    let result = cx.call(call);
    download_outputs(cx, options).and(result)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn compiler_settings_exclude_logs() {
        let ids =
            [CU_JIT_ERROR_LOG_BUFFER, CU_JIT_MAX_REGISTERS, CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES].map(|id| id as Enum);
        let settings =
            get_compiler_settings(&JitOptions { ids: ids.into(), values: vec![1, 2, 3], ..JitOptions::default() });
        assert_eq!((settings.ids, settings.values), (vec![ids[1]], vec![2]));
    }
}
