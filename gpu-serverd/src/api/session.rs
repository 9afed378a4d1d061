//! The TLS session of one client, which carries length-prefixed messages.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::pin::Pin;
use std::task::{self, Poll, Waker};
use std::time::Duration;

use anyhow::{Context, bail};
use outboard_calls::Status;
use outboard_identity::{Peer, get_peer_fingerprints, is_lease_key};
use outboard_protocol::{DecodeError, MessageHeader, Refusal, Response, Secret, decode, encode};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::server::TlsStream;
use zerocopy::{FromZeros, IntoBytes};

use crate::credentials::Credentials;
use crate::refusal::refuse;

/// The timeout of each step that waits for the client.
pub const CLIENT_TIMEOUT: Duration = Duration::from_secs(10);

/// A socket, and the key for the records that follow its TLS session.
pub type KeyedSocket = (OwnedFd, Secret);

pub struct Session {
    pub peer: Peer,
    pub peer_address: SocketAddr,
    pub credentials: Credentials,
    stream: TlsStream<TcpStream>,
}

impl Session {
    pub fn new(stream: TlsStream<TcpStream>, peer_address: SocketAddr) -> anyhow::Result<Self> {
        let connection = stream.get_ref().1;
        let peer = Peer::from_connection(connection)?;
        let vm_name = peer.is_vm.then(|| peer.name.to_string());
        let credentials = Credentials {
            key_fingerprints: get_peer_fingerprints(connection),
            vm_name,
            is_lease_key: is_lease_key(connection),
        };
        Ok(Self { peer, peer_address, credentials, stream })
    }

    pub fn local_address(&self) -> io::Result<SocketAddr> {
        self.stream.get_ref().0.local_addr()
    }

    pub async fn receive_message<T: DeserializeOwned>(&mut self) -> anyhow::Result<T> {
        let read_message = async {
            let mut header = MessageHeader::new_zeroed();
            self.stream.read_exact(header.as_mut_bytes()).await?;
            let mut body = vec![0; header.validate()?];
            self.stream.read_exact(&mut body).await?;
            anyhow::Ok(decode(&body)?)
        };
        let is_eof = |error: &io::Error| error.kind() == io::ErrorKind::UnexpectedEof;
        match timeout(CLIENT_TIMEOUT, read_message).await.ok().with_context(describe_timeout)? {
            Err(error) if error.downcast_ref().is_some_and(is_eof) => {
                bail!("the client closed the connection; its own output gives the cause")
            }
            Err(error) if error.is::<DecodeError>() => {
                self.reject(refuse(Status::SYSTEM_DRIVER_MISMATCH, error.to_string())).await
            }
            other => other,
        }
    }

    /// Waits for the start of the next message. Returns `false` if the client closed the connection.
    pub async fn wait_for_message(&mut self) -> anyhow::Result<bool> {
        let buffered = timeout(CLIENT_TIMEOUT, self.stream.fill_buf()).await.ok().with_context(describe_timeout)?;
        Ok(buffered.is_ok_and(|bytes| !bytes.is_empty()))
    }

    /// Returns when the client closes the connection, or sends data.
    pub async fn wait_until_readable(&mut self) {
        let _ = self.stream.fill_buf().await;
    }

    /// Whether the client has closed the connection. It does not wait.
    pub fn is_closed(&mut self) -> bool {
        let mut context = task::Context::from_waker(Waker::noop());
        matches!(Pin::new(&mut self.stream).poll_fill_buf(&mut context), Poll::Ready(Ok([]) | Err(_)))
    }

    pub async fn send_response<T: Serialize>(&mut self, response: &Response<T>) -> io::Result<()> {
        self.stream.write_all(&encode(response)).await?;
        self.stream.flush().await
    }

    /// Sends `response`, and returns a refusal as an error, which ends the session.
    pub async fn send_or_reject<T: Serialize>(&mut self, response: Response<T>) -> anyhow::Result<()> {
        self.send_response(&response).await?;
        Ok(response.map(drop)?)
    }

    /// Sends `refusal`, and returns it as an error.
    pub async fn reject<T>(&mut self, refusal: Refusal) -> anyhow::Result<T> {
        Err(self.send_or_reject::<()>(Err(refusal)).await.expect_err("a refusal is an error"))
    }

    /// Duplicates the socket, so that it outlives the session.
    pub fn export_socket(&self) -> anyhow::Result<KeyedSocket> {
        let (socket, connection) = self.stream.get_ref();
        Ok((socket.as_fd().try_clone_to_owned()?, Secret::from_tls_exporter(connection)?))
    }
}

fn describe_timeout() -> String {
    format!("the client sent no message within {CLIENT_TIMEOUT:?}")
}
