//! The client side of a node's gateway.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use outboard_identity::{Certificate, describe_io_error, node_server_name};
use outboard_types::{Endpoint, Name};
use rustls::ClientConfig;
use tokio::net::{TcpStream, UnixStream};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use zbus::connection::Builder;
use zbus::proxy::{CacheProperties, Defaults};
use zbus::{Connection, Guid, Proxy};

use crate::relay::{build_over_tls, relay_messages};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(15);
const CALL_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot connect to {endpoint}; check that the node is on, and its address")]
    Connect { endpoint: Endpoint, source: io::Error },
    #[error("no secure connection to {endpoint}: {reason}")]
    Tls { endpoint: Endpoint, reason: String },
    #[error("{0}")]
    Refused(String),
    #[error(transparent)]
    Bus(#[from] zbus::Error),
}

/// One node's gateway, and the TLS identity to present to it.
#[derive(Clone, Debug)]
pub struct Remote {
    pub node: Name,
    pub endpoint: Endpoint,
    pub tls: Arc<ClientConfig>,
}

impl Remote {
    /// Connects to the node's bus.
    pub async fn connect(&self) -> Result<Connection, Error> {
        Ok(self.connect_with_certificate().await?.0)
    }

    /// Connects to the node's bus, and also returns the node's certificate.
    pub async fn connect_with_certificate(&self) -> Result<(Connection, Certificate), Error> {
        self.open_connection(async |builder| builder.method_timeout(CALL_TIMEOUT).build().await).await
    }

    /// Connects to the node's bus, for calls that can take up to `call_timeout`.
    pub async fn connect_for_slow_calls(&self, call_timeout: Duration) -> Result<Connection, Error> {
        Ok(self.open_connection(async |builder| builder.method_timeout(call_timeout).build().await).await?.0)
    }

    /// Connects to the node's bus, and returns a proxy for one interface.
    pub async fn connect_proxy<P: From<Proxy<'static>> + Defaults>(&self) -> Result<P, Error> {
        Ok(Self::create_proxy(&self.connect().await?).await?)
    }

    /// Creates a proxy without a property cache, so that each read proves that the node is reachable.
    pub async fn create_proxy<P: From<Proxy<'static>> + Defaults>(connection: &Connection) -> zbus::Result<P> {
        zbus::proxy::Builder::new(connection).cache_properties(CacheProperties::No).build().await
    }

    /// Relays the local D-Bus client on `local` to the node's bus.
    pub async fn forward(&self, local: UnixStream) -> Result<(), Error> {
        let (bus, _) = self.open_connection(async |builder| builder.p2p().build_message_stream().await).await?;
        let local = local.into_std().map_err(zbus::Error::from)?;
        let client = Builder::unix_stream(local).server(Guid::generate()).p2p().build_message_stream().await?;
        // A session normally ends with one side closing. The client reports a premature close itself.
        let result = relay_messages(client, bus, |_| Ok(())).await;
        log::debug!("a session with {} ended: {result:?}", self.node);
        Ok(())
    }

    async fn open_connection<T, F>(&self, build: impl FnOnce(Builder<'static>) -> F) -> Result<(T, Certificate), Error>
    where
        F: Future<Output = zbus::Result<T>>,
    {
        let connect = async {
            let stream = timeout(CONNECT_TIMEOUT, TcpStream::connect(self.endpoint.to_string())).await??;
            stream.set_nodelay(true).map(|()| stream)
        };
        let stream = connect.await.map_err(|source| Error::Connect { endpoint: self.endpoint.clone(), source })?;
        let to_tls_error =
            |error: io::Error| Error::Tls { endpoint: self.endpoint.clone(), reason: describe_io_error(&error) };
        let handshake = async {
            let tls = TlsConnector::from(self.tls.clone()).connect(node_server_name(&self.node), stream).await;
            let tls = tls.map_err(to_tls_error)?;
            let certificate =
                tls.get_ref().1.peer_certificates().and_then(|chain| Certificate::parse(chain.first()?).ok());
            let certificate =
                certificate.ok_or_else(|| to_tls_error(io::Error::other("the node's certificate cannot be parsed")))?;
            let (builder, copy_task) = build_over_tls(tls).map_err(to_tls_error)?;
            match build(builder).await {
                Ok(connection) => Ok((connection, certificate)),
                Err(zbus::Error::FDO(ref error)) if let zbus::fdo::Error::AccessDenied(reason) = &**error => {
                    Err(Error::Refused(reason.clone()))
                }
                // In TLS 1.3 a client learns only at its first read that its certificate was rejected.
                Err(error) => Err(copy_task.await.ok().and_then(Result::err).map_or(error.into(), to_tls_error)),
            }
        };
        timeout(HANDSHAKE_TIMEOUT, handshake).await.map_err(|elapsed| to_tls_error(elapsed.into()))?
    }
}
