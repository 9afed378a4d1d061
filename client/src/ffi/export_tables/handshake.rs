//! The digest that the CUDA runtime requests from the driver at startup. It covers addresses and ids in this process,
//! so the worker cannot compute it.

use md2::{Digest, Md2};
use outboard_calls::{
    Call, Stream,
    sys::CUdevice_attribute::*,
    table::{cuDeviceGetAttribute, cuDeviceGetUuid, cuGetExportTable},
    types::{Device, Enum},
};
use zerocopy::IntoBytes;

use crate::{
    api::device,
    call::call_context::CallContext,
    error::CudaResult,
    ffi::{globals, startup},
    multi_worker::routing,
};

const HMAC_KEY: [u8; 16] = 0x146addae_53a9a752_aa084136_0bf55a9f_u128.to_be_bytes();

/// MD2's block size equals the key length, so the key needs no padding.
fn compute_hmac_md2(message: &[u8]) -> [u8; 16] {
    let start_hash = |pad: u8| Md2::new_with_prefix(HMAC_KEY.map(|byte| byte ^ pad));
    start_hash(0x5c).chain_update(start_hash(0x36).chain_update(message).finalize()).finalize().into()
}

/// `addresses` holds those of the runtime table, the handshake table, and the function that the runtime called.
pub fn compute_digest(version: u32, time: u64, addresses: [usize; 3]) -> CudaResult<[u8; 16]> {
    // The runtime makes three requests, which the last digit of `version` distinguishes.
    match version % 10 {
        0 => return Ok(0x8ed383aa_1f4cd1e8_3341181c_03cb675c_u128.to_le_bytes()),
        1 => return Ok(0x8ed383aa_1f4cd1e8_1841181c_03cb675c_u128.to_le_bytes()),
        _ => {}
    }
    // SAFETY: `pthread_self` has no preconditions, and `cx` does not outlive this function.
    let (thread_id, cx) =
        unsafe { (libc::pthread_self(), globals::create_call_context(cuGetExportTable::INFO.id, Stream::LEGACY)?) };
    let ids = [startup::get_supported_version().cast_unsigned(), version, std::process::id()];
    let mut message = [ids.as_bytes(), &thread_id.as_bytes()[..4], addresses.as_bytes(), time.as_bytes()].concat();
    for ordinal in 0..cx.workers.devices.device_count() {
        append_device_identity(&cx, ordinal, &mut message)?;
    }
    Ok(compute_hmac_md2(&message))
}

/// Appends the UUID and PCI address of device `ordinal`, as the application sees them.
fn append_device_identity(cx: &CallContext, ordinal: Device, message: &mut Vec<u8>) -> CudaResult {
    let (mut uuid, mut value) = ([0; 16], 0);
    let mut call = cuDeviceGetUuid { uuid: (&mut uuid).into(), device: ordinal };
    // SAFETY: the pointers are to locals.
    unsafe {
        let cx = routing::route_call(cx, &mut call)?;
        device::get_uuid_v1(&cx, call)?;
        message.extend(uuid);
        for attribute in
            [CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID, CU_DEVICE_ATTRIBUTE_PCI_BUS_ID, CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID]
        {
            device::get_attribute(
                &cx,
                cuDeviceGetAttribute { value: (&mut value).into(), attribute: attribute as Enum, device: ordinal },
            )?;
            message.extend(value.as_bytes());
        }
    }
    Ok(())
}
