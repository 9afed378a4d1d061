//! Passing file descriptors over a Unix socket.

use std::{
    io::{IoSlice, IoSliceMut},
    os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd},
};

use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
use outboard_protocol::handshake::MAX_EXTRA_SOCKETS;

use crate::error::LinkError;

/// Sends `bytes`, which must not be empty, with `descriptors` attached.
pub fn send_descriptors(socket: BorrowedFd, bytes: &[u8], descriptors: &[RawFd]) -> Result<(), LinkError> {
    let rights = [ControlMessage::ScmRights(descriptors)];
    sendmsg::<()>(socket.as_raw_fd(), &[IoSlice::new(bytes)], &rights, MsgFlags::MSG_NOSIGNAL, None)?;
    Ok(())
}

/// Returns the number of bytes received into `buffer`, which is at least 1, and the attached descriptors.
pub fn receive_descriptors(socket: BorrowedFd, buffer: &mut [u8]) -> Result<(usize, Vec<OwnedFd>), LinkError> {
    let mut control_buffer = nix::cmsg_space!([RawFd; 2 + MAX_EXTRA_SOCKETS]);
    let mut buffers = [IoSliceMut::new(buffer)];
    let message = loop {
        match recvmsg::<()>(socket.as_raw_fd(), &mut buffers, Some(&mut control_buffer), MsgFlags::MSG_CMSG_CLOEXEC) {
            Err(nix::Error::EINTR) => {}
            result => break result?,
        }
    };
    let mut descriptors = Vec::new();
    for control_message in message.cmsgs()? {
        if let ControlMessageOwned::ScmRights(received) = control_message {
            // SAFETY: the kernel has just installed these descriptors, so nothing else owns them.
            descriptors.extend(received.into_iter().map(|descriptor| unsafe { OwnedFd::from_raw_fd(descriptor) }));
        }
    }
    if message.bytes == 0 { Err(LinkError::Closed) } else { Ok((message.bytes, descriptors)) }
}
