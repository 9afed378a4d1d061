//! The client of the daemon's cache of code images.
//!
//! Requests do not wait for a daemon that is restarting, because the client can send the image again.

use std::{
    fs::File,
    io::{self, Write},
    os::{fd::AsRawFd, unix::fs::FileExt},
};

use nix::{
    fcntl::{FcntlArg, fcntl},
    sys::memfd::{MFdFlags, memfd_create},
};
use outboard_calls::{Status, types::BrokerKey};
use outboard_protocol::daemon::{BrokerOp, IMAGE_SEALS};

use super::fd_broker::FdBrokerClient;
use crate::error::CudaResult;

/// Fills `buffer` with the image that the tenant stored under `digest`.
pub fn load_image(broker: &FdBrokerClient, digest: BrokerKey, buffer: &mut [u8]) -> CudaResult {
    let file = broker.request_once(BrokerOp::LoadImage, digest, &[]).map(File::from);
    file.and_then(|file| file.read_exact_at(buffer, 0).ok()).ok_or(Status::NOT_FOUND)
}

pub fn store_image(broker: &FdBrokerClient, digest: BrokerKey, image: &[u8]) -> CudaResult {
    let file = create_sealed_file(image).map_err(|_| Status::OUT_OF_MEMORY)?;
    broker.request_once(BrokerOp::StoreImage, digest, &[file.as_raw_fd()]);
    Ok(())
}

fn create_sealed_file(contents: &[u8]) -> io::Result<File> {
    let mut file = File::from(memfd_create("image", MFdFlags::MFD_ALLOW_SEALING)?);
    file.write_all(contents)?;
    fcntl(&file, FcntlArg::F_ADD_SEALS(IMAGE_SEALS))?;
    Ok(file)
}
