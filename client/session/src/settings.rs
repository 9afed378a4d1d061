//! The client's settings, from environment variables and the client file.

use std::{collections::BTreeMap, env, ffi::OsString, path::PathBuf, sync::Arc};

use outboard_calls::{Status, VISIBLE_DEVICES};
use outboard_identity::Identity;
use outboard_link::settings::ClientFile;

use crate::failure::ConnectFailure;

/// Longer `CUDA_*` values are not sent to the server.
const MAX_VARIABLE_BYTES: usize = 4095;

/// An empty variable counts as unset.
fn get_variable(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

/// Environment variables take precedence. The client file is read only if they lack the servers or the identity.
pub(crate) fn load_settings() -> Result<ClientFile, ConnectFailure> {
    let get_text = |name| get_variable(name).map(|value| value.to_string_lossy().into_owned());
    let servers = get_text("OUTBOARD_SERVER").map(|list| list.split(',').map(|server| server.trim().into()).collect());
    let link = (get_text("OUTBOARD_LINK").map(|name| name.parse()).transpose())
        .map_err(|error| ConnectFailure::new(Status::INVALID_VALUE, format!("OUTBOARD_LINK: {error}")))?;
    let lease = get_text(outboard_lease::LEASE_VARIABLE);
    let (servers, identity) = match (servers, get_variable("OUTBOARD_IDENTITY").map(PathBuf::from)) {
        (Some(servers), Some(identity)) => return Ok(ClientFile { servers, identity, link, lease }),
        incomplete => incomplete,
    };
    let path = ClientFile::default_path().ok_or_else(|| {
        let remedy = format!("start the program with `outboard run`, or write {}", ClientFile::PATH);
        ConnectFailure::new(Status::NO_DEVICE, format!("no GPU server is set; {remedy}"))
    })?;
    let file = ClientFile::load(&path).map_err(|error| ConnectFailure::new(Status::NO_DEVICE, error.to_string()))?;
    Ok(ClientFile {
        servers: servers.unwrap_or(file.servers),
        identity: identity.unwrap_or(file.identity),
        link: link.or(file.link),
        lease: lease.or(file.lease),
    })
}

pub(crate) fn load_tls_config(settings: &ClientFile) -> Result<Arc<rustls::ClientConfig>, ConnectFailure> {
    let revoked_keys = env::var(outboard_identity::REVOKED_KEYS_VARIABLE).unwrap_or_default();
    Identity::load(&settings.identity)
        .inspect(|identity| identity.revocations().extend(revoked_keys.split(',')))
        .and_then(|identity| identity.client_config())
        .map_err(|error| ConnectFailure::from_error_chain(Status::NOT_PERMITTED, &error))
}

/// Returns the `CUDA_*` variables to send to the server. Leased devices are numbered across workers, so under a lease
/// the client applies `CUDA_VISIBLE_DEVICES` itself.
pub(crate) fn collect_cuda_variables(is_leased: bool) -> BTreeMap<String, String> {
    env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
        .filter(|(name, value)| name.starts_with("CUDA_") && value.len() <= MAX_VARIABLE_BYTES)
        .filter(|(name, _)| !(is_leased && name == VISIBLE_DEVICES))
        .collect()
}
