//! Process queries. The server lists the tenant's workers, and each is replaced by the process that it serves. A worker
//! whose process this one cannot see is left out, because its ID would name some other process.

use std::collections::BTreeMap;

use outboard_calls::{
    Call, InOut, Out, Status,
    nvml_list::{query_nvml_list, write_nvml_list},
    nvml_sys::{
        nvmlProcessDetail_v1_t, nvmlProcessInfo_t, nvmlProcessUtilizationInfo_v1_t, nvmlProcessUtilizationSample_t,
    },
    table::*,
    types::{Handle, WorkerProcess},
};
use outboard_protocol::accounting::MAX_WORKERS_PER_ACCOUNT;

use crate::ffi::nvml::{
    errors::{NvmlError, NvmlResult},
    forwarding,
};

/// The `mode` of `nvmlProcessDetailList_t` that selects compute processes. A worker is of no other kind.
const COMPUTE_MODE: u32 = 0;

/// An entry of the list in the undocumented table that `nvidia-smi` uses.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct NamedProcess {
    details: nvmlProcessDetail_v1_t,
    name: [u8; 4096],
}

/// Returns the list that the call from `make_call` writes, with the local process ID in each entry's `get_pid`.
unsafe fn query_local_list<T, C: Call>(
    device: Handle,
    make_call: impl Fn(InOut<u32>, InOut<T>) -> C,
    get_pid: fn(&mut T) -> &mut u32,
) -> NvmlResult<Vec<T>> {
    let query =
        |count, list| forwarding::forward(make_call(count, list)).map_err(|error| Status(error.0.cast_signed()));
    let mut entries = query_nvml_list(query)?;
    let mut workers = [WorkerProcess::default(); MAX_WORKERS_PER_ACCOUNT];
    forwarding::forward(outboardListWorkers { device, workers: Out(workers.as_mut_ptr()), capacity: workers.len() })?;
    let with_local_pid = |worker: &WorkerProcess| Some((worker.pid, outboard_session::find_local_pid(worker.client)?));
    let local_pids: BTreeMap<_, _> =
        workers.iter().filter(|worker| worker.pid != 0).filter_map(with_local_pid).collect();
    entries.retain_mut(|entry| local_pids.get(get_pid(entry)).map(|&pid| *get_pid(entry) = pid).is_some());
    Ok(entries)
}

unsafe fn query_processes(device: Handle) -> NvmlResult<Vec<nvmlProcessInfo_t>> {
    let make_call = |count, processes| nvmlDeviceGetComputeRunningProcesses_v3 { device, count, processes };
    query_local_list(device, make_call, |process| &mut process.pid)
}

unsafe fn query_process_details(device: Handle) -> NvmlResult<Vec<nvmlProcessDetail_v1_t>> {
    let to_details = |nvmlProcessInfo_t { pid, usedGpuMemory, gpuInstanceId, computeInstanceId }| {
        nvmlProcessDetail_v1_t { pid, usedGpuMemory, gpuInstanceId, computeInstanceId, usedGpuCcProtectedMemory: 0 }
    };
    Ok(query_processes(device)?.into_iter().map(to_details).collect())
}

unsafe fn query_utilization(device: Handle, since: u64) -> NvmlResult<Vec<nvmlProcessUtilizationSample_t>> {
    let make_call = |count, samples| nvmlDeviceGetProcessUtilization { device, samples, count, since };
    let samples = query_local_list(device, make_call, |sample| &mut sample.pid)?;
    if samples.is_empty() { Err(NvmlError::NOT_FOUND) } else { Ok(samples) }
}

pub unsafe fn list_compute_processes(call: nvmlDeviceGetComputeRunningProcesses_v3) -> NvmlResult {
    Ok(write_nvml_list(call.count, call.processes, &query_processes(call.device)?)?)
}

pub unsafe fn list_compute_processes_v1(call: nvmlDeviceGetComputeRunningProcesses) -> NvmlResult {
    let processes = query_processes(call.device)?;
    let records: Vec<_> = processes.iter().map(|process| [process.pid.into(), process.usedGpuMemory]).collect();
    Ok(write_nvml_list(call.count, call.processes, &records)?)
}

pub unsafe fn list_process_details(call: nvmlDeviceGetRunningProcessDetailList) -> NvmlResult {
    let list = call.list.0.as_mut().ok_or(NvmlError::INVALID_ARGUMENT)?;
    let processes = if list.mode == COMPUTE_MODE { query_process_details(call.device)? } else { Vec::new() };
    Ok(write_nvml_list((&mut list.numProcArrayEntries).into(), InOut(list.procArray), &processes)?)
}

pub unsafe fn list_named_processes(device: Handle, count: InOut<u32>, list: InOut<NamedProcess>) -> NvmlResult {
    let add_name = |details: nvmlProcessDetail_v1_t| {
        let mut process = NamedProcess { details, name: [0; _] };
        // The process may have exited, which leaves its name empty.
        let _ = copy_process_name(details.pid, &mut process.name);
        process
    };
    Ok(write_nvml_list(count, list, &Vec::from_iter(query_process_details(device)?.into_iter().map(add_name)))?)
}

pub unsafe fn list_utilization(call: nvmlDeviceGetProcessUtilization) -> NvmlResult {
    Ok(write_nvml_list(call.count, call.samples, &query_utilization(call.device, call.since)?)?)
}

/// A worker has no access to the JPEG and optical flow engines.
pub unsafe fn list_utilization_details(call: nvmlDeviceGetProcessesUtilizationInfo) -> NvmlResult {
    let list = call.list.0.as_mut().ok_or(NvmlError::INVALID_ARGUMENT)?;
    let to_details = |nvmlProcessUtilizationSample_t { pid, timeStamp, smUtil, memUtil, encUtil, decUtil }| {
        nvmlProcessUtilizationInfo_v1_t { timeStamp, pid, smUtil, memUtil, encUtil, decUtil, jpgUtil: 0, ofaUtil: 0 }
    };
    let samples: Vec<_> = query_utilization(call.device, list.lastSeenTimeStamp)?.into_iter().map(to_details).collect();
    Ok(write_nvml_list((&mut list.processSamplesCount).into(), InOut(list.procUtilArray), &samples)?)
}

pub unsafe fn get_process_name(call: nvmlSystemGetProcessName) -> NvmlResult {
    if call.name.0.is_null() || call.len == 0 {
        return Err(NvmlError::INVALID_ARGUMENT);
    }
    copy_process_name(call.pid, std::slice::from_raw_parts_mut(call.name.0.cast(), call.len as usize))
}

/// Copies the first argument of the process `pid`, truncated to fit the non-empty `output` with its terminator.
fn copy_process_name(pid: u32, output: &mut [u8]) -> NvmlResult {
    let arguments = std::fs::read(format!("/proc/{pid}/cmdline")).map_err(|_| NvmlError::NOT_FOUND)?;
    let len = arguments.iter().take(output.len() - 1).take_while(|&&byte| byte != 0).count();
    output[..len].copy_from_slice(&arguments[..len]);
    output[len] = 0;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_name_is_truncated() {
        let mut name = [0xff; 4];
        assert!(copy_process_name(std::process::id(), &mut name).is_ok());
        assert_eq!((&name[..3], name[3]), (&std::env::args().next().unwrap().as_bytes()[..3], 0));
    }

    #[test]
    fn named_process_has_the_size_that_nvidia_smi_allocates() {
        assert_eq!(size_of::<NamedProcess>(), 4128);
    }
}
