//! Connections that a test makes itself, without a CUDA program.

use std::sync::Arc;

use outboard_identity::{Identity, any_node_server_name};
use outboard_link::{ConnectError, TlsSession};
use outboard_protocol::handshake::{Library, OpenRequest};
use outboard_remote_tests::Server;
use rustls::{ClientConfig, ClientConnection};

/// `key_file` is a file name in the server's key directory.
pub fn load_client_config(server: &Server, key_file: &str) -> Arc<ClientConfig> {
    Identity::load(&server.file.keys().dir().join(key_file)).unwrap().client_config().unwrap()
}

pub fn open_session(server: &Server, tls: &Arc<ClientConfig>) -> Result<TlsSession, ConnectError> {
    TlsSession::open(&server.address, tls, &any_node_server_name())
}

/// A tenant's TLS state machine, for a test that writes raw bytes.
pub fn create_tls_client(server: &Server) -> ClientConnection {
    ClientConnection::new(load_client_config(server, "tenant.pem"), any_node_server_name()).unwrap()
}

/// An NVML connection needs no arena in the test's process.
pub fn make_nvml_request() -> OpenRequest {
    OpenRequest { library: Library::Nvml, ..OpenRequest::default() }
}
