//! Gives devices the same indices, UUIDs and PCI addresses as the CUDA client does.

use std::{ffi::CString, mem::offset_of};

use outboard_calls::{CStrPtr, Call, Out, nvml_sys, table::*, types::Handle};
use outboard_session::{DeviceIdentityMask, LeasedDevice};

use crate::ffi::nvml::{
    errors::{NvmlError, NvmlResult},
    forwarding, sessions,
};

/// The result is empty if nothing is leased, in which case the only worker's indices apply.
fn list_leased_devices() -> NvmlResult<Vec<LeasedDevice>> {
    sessions::get_assignments().map(outboard_session::list_leased_devices)
}

fn get_worker_index(device: Handle) -> usize {
    sessions::untag_handle(device).0
}

fn get_identity_mask(device: Handle) -> NvmlResult<DeviceIdentityMask> {
    let assignment = sessions::get_assignments()?.get(get_worker_index(device));
    assignment.map(|assignment| assignment.identity_mask).ok_or(NvmlError::INVALID_ARGUMENT)
}

unsafe fn write_output<T>(output: Out<T>, value: T) -> NvmlResult {
    output.write(value).map_err(|_| NvmlError::INVALID_ARGUMENT)
}

pub unsafe fn get_count(call: nvmlDeviceGetCount_v2) -> NvmlResult {
    match list_leased_devices()?.len() {
        0 => forwarding::forward(call),
        count => write_output(call.count, count.try_into().map_err(|_| NvmlError::INVALID_ARGUMENT)?),
    }
}

pub unsafe fn get_by_index(call: nvmlDeviceGetHandleByIndex_v2) -> NvmlResult {
    let leased = list_leased_devices()?;
    if leased.is_empty() {
        return forwarding::forward(call);
    }
    let device = leased.get(call.index as usize).ok_or(NvmlError::INVALID_ARGUMENT)?;
    forwarding::forward_to(
        device.worker_index,
        nvmlDeviceGetHandleByIndex_v2 { index: device.local_ordinal.into(), ..call },
    )
}

pub unsafe fn get_index(call: nvmlDeviceGetIndex) -> NvmlResult {
    forwarding::forward(call)?;
    let location = (get_worker_index(call.device), *call.index.0);
    let found = (0..)
        .zip(list_leased_devices()?)
        .find(|(_, device)| (device.worker_index, device.local_ordinal.into()) == location);
    found.map_or(Ok(()), |(index, _)| write_output(call.index, index))
}

/// Asks each worker in turn for the device with the identifier `masked_id`. `unmask` converts it for one worker.
unsafe fn find_device<C: Call>(
    masked_id: CStrPtr,
    unmask: fn(DeviceIdentityMask, &mut [u8]),
    make_call: impl Fn(CStrPtr) -> C,
) -> NvmlResult {
    let mut result = Err(NvmlError::NOT_FOUND);
    for (worker_index, assignment) in sessions::get_assignments()?.iter().enumerate() {
        let mut real_id = masked_id.read().map_err(|_| NvmlError::INVALID_ARGUMENT)?.to_bytes().to_vec();
        unmask(assignment.identity_mask, &mut real_id);
        let real_id = CString::new(real_id).map_err(|_| NvmlError::INVALID_ARGUMENT)?;
        result = result.or_else(|_| forwarding::forward_to(worker_index, make_call(CStrPtr(real_id.as_ptr()))));
    }
    result
}

pub unsafe fn get_by_uuid(call: nvmlDeviceGetHandleByUUID) -> NvmlResult {
    find_device(call.uuid, DeviceIdentityMask::mask_uuid_text, |uuid| nvmlDeviceGetHandleByUUID { uuid, ..call })
}

pub unsafe fn get_by_bus_id(call: nvmlDeviceGetHandleByPciBusId_v2) -> NvmlResult {
    find_device(call.id, DeviceIdentityMask::mask_bus_id, |id| nvmlDeviceGetHandleByPciBusId_v2 { id, ..call })
}

pub unsafe fn get_by_serial(call: nvmlDeviceGetHandleBySerial) -> NvmlResult {
    find_device(call.serial, |_, _| {}, |serial| nvmlDeviceGetHandleBySerial { serial, ..call })
}

pub unsafe fn get_uuid(call: nvmlDeviceGetUUID) -> NvmlResult {
    forwarding::forward(call)?;
    get_identity_mask(call.device)?
        .mask_uuid_text(std::slice::from_raw_parts_mut(call.text.0.cast(), call.len as usize));
    Ok(())
}

/// Makes `call`, which writes the structure at `pci_info`, and masks the domain and the bus id strings at the given offsets.
unsafe fn get_masked_pci_info(
    call: impl Call,
    device: Handle,
    pci_info: *mut u8,
    domain_offset: usize,
    bus_id_offsets: &[usize],
) -> NvmlResult {
    forwarding::forward(call)?;
    let (mask, domain) = (get_identity_mask(device)?, pci_info.add(domain_offset).cast::<u32>());
    *domain = mask.mask_pci_domain(*domain);
    bus_id_offsets
        .iter()
        .for_each(|&offset| mask.mask_bus_id(std::slice::from_raw_parts_mut(pci_info.add(offset), 16)));
    Ok(())
}

const DOMAIN_OFFSET: usize = offset_of!(nvml_sys::nvmlPciInfo_t, domain);

pub unsafe fn get_pci_info_v1(call: nvmlDeviceGetPciInfo) -> NvmlResult {
    get_masked_pci_info(call, call.device, call.pci.0.cast(), DOMAIN_OFFSET, &[0])
}

pub unsafe fn get_pci_info_v2(call: nvmlDeviceGetPciInfo_v2) -> NvmlResult {
    get_masked_pci_info(call, call.device, call.pci.0.cast(), DOMAIN_OFFSET, &[0])
}

pub unsafe fn get_pci_info(call: nvmlDeviceGetPciInfo_v3) -> NvmlResult {
    get_masked_pci_info(
        call,
        call.device,
        call.info.0.cast(),
        DOMAIN_OFFSET,
        &[0, offset_of!(nvml_sys::nvmlPciInfo_t, busId)],
    )
}

pub unsafe fn get_extended_pci_info(call: nvmlDeviceGetPciInfoExt) -> NvmlResult {
    use nvml_sys::nvmlPciInfoExt_v1_t as PciInfo;
    get_masked_pci_info(
        call,
        call.device,
        call.pci.0.0.cast(),
        offset_of!(PciInfo, domain),
        &[offset_of!(PciInfo, busId)],
    )
}

/// Forwards `call` if both `devices` have the same worker, and otherwise writes `cross_worker_value` to `output`.
unsafe fn query_device_pair<T>(
    call: impl Call,
    devices: [Handle; 2],
    output: Out<T>,
    cross_worker_value: T,
) -> NvmlResult {
    let [first, second] = devices.map(get_worker_index);
    if first == second { forwarding::forward(call) } else { write_output(output, cross_worker_value) }
}

pub unsafe fn get_peer_status(call: nvmlDeviceGetP2PStatus) -> NvmlResult {
    query_device_pair(
        call,
        [call.device, call.peer],
        call.status,
        nvml_sys::nvmlGpuP2PStatus_enum_NVML_P2P_STATUS_NOT_SUPPORTED,
    )
}

pub unsafe fn get_common_ancestor(call: nvmlDeviceGetTopologyCommonAncestor) -> NvmlResult {
    query_device_pair(call, [call.device, call.peer], call.level, nvml_sys::nvmlGpuLevel_enum_NVML_TOPOLOGY_SYSTEM)
}

pub unsafe fn check_same_board(call: nvmlDeviceOnSameBoard) -> NvmlResult {
    query_device_pair(call, [call.device1, call.device2], Out(call.on_same_board.0), 0)
}
