//! Internal calls that use the daemon's descriptor broker and image cache.

use std::os::fd::{FromRawFd, IntoRawFd, OwnedFd};

use outboard_calls::{In, table::*};

use crate::{daemon::image_cache, error::CudaResult, services::Services};

pub unsafe fn export_fd(services: &Services, call: outboardExportFd) -> CudaResult {
    // SAFETY: the key is part of the request, and the client passes ownership of a descriptor from the driver.
    let (fd, key) = unsafe { (OwnedFd::from_raw_fd(call.file), call.key.read()?) };
    services.broker.export_fd(key, fd)
}

pub unsafe fn import_fd(services: &Services, call: outboardImportFd) -> CudaResult {
    // SAFETY: the key and the output are part of the request.
    unsafe { call.file.write(services.broker.import_fd(call.key.read()?)?.into_raw_fd()) }
}

pub unsafe fn revoke_fd(services: &Services, call: outboardRevokeFd) -> CudaResult {
    // SAFETY: the key is part of the request.
    services.broker.revoke_fd(unsafe { call.key.read() }?)
}

pub unsafe fn close_fd(_: &Services, call: outboardCloseFd) -> CudaResult {
    // SAFETY: the client passes ownership of a descriptor from the driver or from `import_fd`.
    drop(unsafe { OwnedFd::from_raw_fd(call.file) });
    Ok(())
}

pub unsafe fn load_image(services: &Services, call: outboardLoadCachedImage) -> CudaResult {
    // SAFETY: the digest is part of the request, and the client has allocated the destination in the arena.
    let (digest, buffer) = unsafe { (call.digest.read()?, std::slice::from_raw_parts_mut(call.to as _, call.len)) };
    image_cache::load_image(&services.broker, digest, buffer)
}

pub unsafe fn store_image(services: &Services, call: outboardCacheImage) -> CudaResult {
    // SAFETY: the digest is part of the request, and the client has uploaded the image to the arena.
    let (digest, image) = unsafe { (call.digest.read()?, In(call.from as *mut u8).slice(call.len)?) };
    image_cache::store_image(&services.broker, digest, image)
}
