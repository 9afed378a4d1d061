//! The netboot server's HTTP interface. It has no authentication, so it serves nothing secret, and certifies only keys
//! that the operator has approved.

use std::{
    collections::BTreeMap,
    io::Cursor,
    path::PathBuf,
    sync::{Arc, Mutex, PoisonError},
};

use anyhow::Context;
use axum::{
    Router,
    body::{Body, Bytes},
    extract::{DefaultBodyLimit, Path, State},
    http::{StatusCode, header::CONTENT_LENGTH},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use outboard_appliance::{cmdline, paths};
use outboard_config::{ClusterFile, ClusterFileWatcher, Name, Node};
use outboard_enroll::{Code, EnrollmentRequest, STATUS_ISSUED, STATUS_PENDING, sparse_image};
use outboard_identity::{Authority, Certificate};
use tokio::{fs::File, io::AsyncReadExt};
use tokio_util::io::ReaderStream;

use super::{
    approvals,
    files::{self, INITRD, KERNEL},
};
use crate::{contents::Contents, disk::SECTOR_SIZES};

pub const DEFAULT_PORT: u16 = 7480;
/// An iPXE line that boots an installed system, so that a machine which tries the network first does not install again.
const BOOT_INSTALLED_SYSTEM: &str =
    "iseq ${platform} efi && sanboot --no-describe --drive 0 --extra \\EFI\\outboard ||\n";
const MAX_REQUEST_SIZE: usize = 4096;
/// The number of pending codes that are remembered for each node, so that each is logged only once.
const MAX_LOGGED_CODES: usize = 8;

struct Server {
    cluster: ClusterFileWatcher,
    files: PathBuf,
    url: String,
    logged_codes: Mutex<BTreeMap<Name, Vec<Code>>>,
}

enum HttpError {
    NotFound,
    BadRequest(String),
    /// The cause may contain local paths, so it is logged and not sent to the client.
    Internal(anyhow::Error),
}

impl<E: Into<anyhow::Error>> From<E> for HttpError {
    fn from(error: E) -> Self {
        Self::Internal(error.into())
    }
}

impl IntoResponse for HttpError {
    fn into_response(self) -> Response {
        match self {
            Self::NotFound => (StatusCode::NOT_FOUND, "no such node or file".to_owned()),
            Self::BadRequest(reason) => (StatusCode::BAD_REQUEST, reason),
            Self::Internal(error) => {
                outboard_common::warn_rate_limited!("{error:#}");
                (StatusCode::INTERNAL_SERVER_ERROR, "see the netboot server's output".to_owned())
            }
        }
        .into_response()
    }
}

pub fn create_router(cluster: ClusterFileWatcher, files: PathBuf, url: String) -> Router {
    Router::new()
        .route("/node/{name}/{file}", get(serve_boot_file))
        .route("/cluster.toml", get(serve_cluster_file))
        .route("/enrol/{name}", post(handle_enrollment))
        .layer(DefaultBodyLimit::max(MAX_REQUEST_SIZE))
        .with_state(Arc::new(Server { cluster, files, url, logged_codes: Mutex::default() }))
}

fn find_netboot_node<'a>(cluster: &'a ClusterFile, name: &str) -> Result<&'a Node, HttpError> {
    cluster.config.find_node(name).filter(|node| node.mac.is_some()).ok_or(HttpError::NotFound)
}

async fn serve_cluster_file(State(server): State<Arc<Server>>) -> String {
    server.cluster.current().text.clone()
}

async fn serve_boot_file(
    State(server): State<Arc<Server>>,
    Path((name, file)): Path<(String, String)>,
) -> Result<Response, HttpError> {
    let cluster = server.cluster.current();
    let node = find_netboot_node(&cluster, &name)?;
    let mut appended = Vec::new();
    match file.as_str() {
        "boot.ipxe" => {
            let arguments = files::read_cmdline(&server.files, node.role)?;
            let enroll_argument = format!("{}={}/enrol/{name}", cmdline::ENROLL_URL_KEY, server.url);
            log::info!("{name} is booting");
            let local_boot = if node.install_disk.is_some() { BOOT_INSTALLED_SYSTEM } else { "" };
            let script = format!(
                "#!ipxe\n{local_boot}kernel {KERNEL} initrd={INITRD} {arguments} {enroll_argument}\ninitrd {INITRD}\nboot\n"
            );
            return Ok(script.into_response());
        }
        INITRD => {
            let mut config = Contents::default();
            config.write(paths::BOOT_CONFIG, cluster.text.as_str())?;
            config.write_cpio(&mut appended)?;
        }
        KERNEL => {}
        name if SECTOR_SIZES.into_iter().any(|size| name == sparse_image::format_file_name(size)) => {}
        _ => return Err(HttpError::NotFound),
    }
    let path = files::get_role_directory(&server.files, node.role).join(file);
    let stored_file = File::open(&path).await;
    let stored_file =
        stored_file.with_context(|| format!("cannot read {}; build the netboot files again", path.display()))?;
    let length = stored_file.metadata().await?.len() + appended.len() as u64;
    let stream = ReaderStream::with_capacity(stored_file.chain(Cursor::new(appended)), 1 << 18);
    Ok(([(CONTENT_LENGTH, length)], Body::from_stream(stream)).into_response())
}

async fn handle_enrollment(
    State(server): State<Arc<Server>>,
    Path(name): Path<String>,
    body: Bytes,
) -> Result<Response, HttpError> {
    let cluster = server.cluster.current();
    let name = &cluster.config.find_node(&name).ok_or(HttpError::NotFound)?.name;
    let request: EnrollmentRequest =
        serde_json::from_slice(&body).map_err(|error| HttpError::BadRequest(error.to_string()))?;
    let code = request.code().map_err(|error| HttpError::BadRequest(error.to_string()))?;

    if approvals::read_approval(&cluster, name)? == Some(code) {
        // The signer is loaded each time, because a root rotation replaces it.
        let chain = Authority::load(&cluster.keys().signer_path())?.certify_node(name, &request.public_key)?;
        let certificate = Certificate::from_pem(&chain)?;
        cluster.keys().record_certificate(&certificate)?;
        approvals::write_approval(&cluster.keys(), name, code, Some(certificate.fingerprint))?;
        log::info!("{name} enrolled with code {code}");
        return Ok((StatusCode::from_u16(STATUS_ISSUED)?, chain).into_response());
    }
    let mut logged_codes = server.logged_codes.lock().unwrap_or_else(PoisonError::into_inner);
    let codes = logged_codes.entry(name.clone()).or_default();
    if !codes.contains(&code) {
        codes.insert(0, code);
        codes.truncate(MAX_LOGGED_CODES);
        let kind = if request.has_tpm() { "with a TPM" } else { "with no TPM" };
        log::info!(
            "a machine {kind} requests to enroll as {name}; if {name}'s console shows this code, run: \
             image-build approve {name} {code}"
        );
    }
    Ok(StatusCode::from_u16(STATUS_PENDING)?.into_response())
}
