//! A client's TLS session with a server, which exchanges requests and responses.

use std::{
    io::{self, Read, Write},
    net::{Ipv6Addr, SocketAddr, TcpStream, ToSocketAddrs},
    sync::Arc,
    time::Duration,
};

use outboard_protocol::{MessageHeader, Response, Secret, decode, encode};
use rustls::{ClientConfig, ClientConnection, StreamOwned, pki_types::ServerName};
use serde::{Serialize, de::DeserializeOwned};
use zerocopy::{FromZeros, IntoBytes};

use crate::{connect_error::ConnectError, record::KeyedSocket};

/// The timeout for connecting, and the default timeout for each response.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);

/// Resolves `HOST:PORT`. An IPv6 address must be in brackets, and its zone can be an interface name.
pub fn resolve_address(server: &str) -> io::Result<Vec<SocketAddr>> {
    let to_error = |message: &str| io::Error::new(io::ErrorKind::InvalidInput, message);
    let (host, port) = server
        .rsplit_once(':')
        .and_then(|(host, port)| Some((host, port.parse::<u16>().ok()?)))
        .ok_or_else(|| to_error("the address has no port; add the server's, as in gpu1:7470"))?;
    let host = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
    if host.parse::<Ipv6Addr>().is_ok_and(|address| address.is_unicast_link_local()) {
        let message = format!("a link-local address needs this machine's interface, as in [{host}%eth0]:{port}");
        return Err(to_error(&message));
    }
    Ok((host, port).to_socket_addrs()?.collect())
}

pub struct TlsSession(StreamOwned<ClientConnection, TcpStream>);

impl TlsSession {
    /// Connects to the first address of `server` (`HOST:PORT`) that accepts. The first request does the TLS handshake.
    pub fn open(server: &str, tls: &Arc<ClientConfig>, name: &ServerName<'static>) -> Result<Self, ConnectError> {
        let mut result = Err(ConnectError::Unreachable(io::ErrorKind::NotFound.into()));
        for address in resolve_address(server).map_err(ConnectError::Unreachable)? {
            result = result.or_else(|_| Self::connect_to(&address, tls, name));
        }
        result
    }

    pub fn connect_to(
        address: &SocketAddr,
        tls: &Arc<ClientConfig>,
        name: &ServerName<'static>,
    ) -> Result<Self, ConnectError> {
        Self::connect_with_timeout(address, HANDSHAKE_TIMEOUT, tls, name)
    }

    pub(super) fn connect_with_timeout(
        address: &SocketAddr,
        connect_timeout: Duration,
        tls: &Arc<ClientConfig>,
        name: &ServerName<'static>,
    ) -> Result<Self, ConnectError> {
        let socket = TcpStream::connect_timeout(address, connect_timeout).map_err(ConnectError::Unreachable)?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(HANDSHAKE_TIMEOUT))?;
        Ok(Self(StreamOwned::new(ClientConnection::new(tls.clone(), name.clone())?, socket)))
    }

    pub(super) fn complete_tls_handshake(mut self) -> Result<Self, ConnectError> {
        self.0.conn.complete_io(&mut self.0.sock)?;
        Ok(self)
    }

    /// The underlying socket, for reading its addresses or changing the response timeout.
    pub fn socket(&self) -> &TcpStream {
        &self.0.sock
    }

    /// Sends `message` and waits for its [`Response`].
    pub fn request<T: DeserializeOwned>(&mut self, message: &impl Serialize) -> Result<T, ConnectError> {
        self.0.write_all(&encode(message))?;
        let mut header = MessageHeader::new_zeroed();
        self.0.read_exact(header.as_mut_bytes())?;
        let mut body = vec![0; header.validate()?];
        self.0.read_exact(&mut body)?;
        Ok(decode::<Response<T>>(&body)??)
    }

    /// Ends the TLS session, and returns its socket with the secret for encrypted records.
    pub(super) fn into_keyed_socket(self) -> Result<KeyedSocket, ConnectError> {
        Ok((self.0.sock.into(), Secret::from_tls_exporter(&self.0.conn)?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn zone_can_be_interface_name() {
        assert_eq!(resolve_address("[fe80::1%lo]:7470").unwrap(), ["[fe80::1%1]:7470".parse().unwrap()]);
        assert_eq!(resolve_address("127.0.0.1:1").unwrap(), ["127.0.0.1:1".parse().unwrap()]);
    }

    #[test]
    fn incomplete_address_has_remedy() {
        let error = ConnectError::Unreachable(resolve_address("[::1]").unwrap_err());
        assert_eq!(error.to_string(), "the address has no port; add the server's, as in gpu1:7470");
        assert!(resolve_address("[fe80::1]:1").unwrap_err().to_string().ends_with("as in [fe80::1%eth0]:1"));
    }
}
