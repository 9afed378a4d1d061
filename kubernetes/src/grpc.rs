//! The kubelet's gRPC messages for plugin registration and DRA v1, and a server for them on a Unix socket.

use std::collections::HashMap;
use std::convert::Infallible;
use std::path::Path;

use anyhow::{Context, Result};
use prost::Message;
use tokio::net::UnixListener;
use tonic::body::Body;
use tonic::server::Grpc;
use tonic::transport::Server;
use tonic_prost::ProstCodec;
use tower::service_fn;

pub const GET_INFO: &str = "/pluginregistration.Registration/GetInfo";
pub const NOTIFY_REGISTRATION: &str = "/pluginregistration.Registration/NotifyRegistrationStatus";
pub const PREPARE: &str = "/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin/NodePrepareResources";
pub const UNPREPARE: &str = "/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin/NodeUnprepareResources";

pub type HttpRequest = http::Request<Body>;
pub type HttpResponse = http::Response<Body>;

#[derive(Message)]
pub struct PluginInfo {
    #[prost(string, tag = "1")]
    pub plugin_type: String,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(string, tag = "3")]
    pub endpoint: String,
    #[prost(string, repeated, tag = "4")]
    pub supported_versions: Vec<String>,
}

#[derive(Message)]
pub struct RegistrationStatus {
    #[prost(bool, tag = "1")]
    pub is_registered: bool,
    #[prost(string, tag = "2")]
    pub error: String,
}

/// The request of both [`PREPARE`] and [`UNPREPARE`].
#[derive(Message)]
pub struct ClaimList {
    #[prost(message, repeated, tag = "1")]
    pub claims: Vec<ClaimReference>,
}

#[derive(Message)]
pub struct ClaimReference {
    #[prost(string, tag = "1")]
    pub namespace: String,
    #[prost(string, tag = "2")]
    pub uid: String,
    #[prost(string, tag = "3")]
    pub name: String,
}

#[derive(Message)]
pub struct PrepareResponse {
    /// Keyed by claim UID.
    #[prost(map = "string, message", tag = "1")]
    pub claims: HashMap<String, PrepareResult>,
}

#[derive(PartialEq, Message)]
pub struct PrepareResult {
    #[prost(message, repeated, tag = "1")]
    pub devices: Vec<PreparedDevice>,
    #[prost(string, tag = "2")]
    pub error: String,
}

#[derive(PartialEq, Message)]
pub struct PreparedDevice {
    #[prost(string, repeated, tag = "1")]
    pub request_names: Vec<String>,
    #[prost(string, tag = "2")]
    pub pool_name: String,
    #[prost(string, tag = "3")]
    pub device_name: String,
    #[prost(string, repeated, tag = "4")]
    pub cdi_device_ids: Vec<String>,
}

#[derive(Message)]
pub struct UnprepareResponse {
    /// Keyed by claim UID.
    #[prost(map = "string, message", tag = "1")]
    pub claims: HashMap<String, UnprepareResult>,
}

#[derive(PartialEq, Message)]
pub struct UnprepareResult {
    #[prost(string, tag = "1")]
    pub error: String,
}

/// Decodes the message in `request`, and responds with the result of `handler`.
pub async fn handle_unary<In, Out, F>(request: HttpRequest, mut handler: impl FnMut(In) -> F) -> HttpResponse
where
    In: Message + Default + 'static,
    Out: Message + 'static,
    F: Future<Output = Out>,
{
    let service = service_fn(|request: tonic::Request<In>| {
        let output = handler(request.into_inner());
        async { Ok(tonic::Response::new(output.await)) }
    });
    Grpc::new(ProstCodec::<Out, In>::default()).unary(service, request).await
}

/// Replaces the socket at `path` at once. The result serves it.
pub fn bind_server<F>(
    path: &Path,
    route: impl Fn(HttpRequest) -> F + Clone + Send + 'static,
) -> Result<impl Future<Output = Result<(), tonic::transport::Error>>>
where
    F: Future<Output = HttpResponse> + Send + 'static,
{
    let _ = std::fs::remove_file(path);
    let listener = UnixListener::bind(path).with_context(|| format!("cannot listen on {}", path.display()))?;
    let connections = futures_util::stream::poll_fn(move |context| {
        listener.poll_accept(context).map(|result| Some(result.map(|(socket, _)| socket)))
    });
    let service = service_fn(move |request| {
        let response = route(request);
        async { Ok::<_, Infallible>(response.await) }
    });
    Ok(Server::builder().serve_with_incoming(service, connections))
}
