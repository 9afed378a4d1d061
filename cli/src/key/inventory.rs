//! The certificates that a keys directory has, as key files or as records of issued keys.

use std::collections::HashSet;
use std::path::PathBuf;

use outboard_config::KeyDirectory;
use outboard_identity::{Certificate, Error};

/// Loads the certificate of each key file, and then the record of each key whose file is elsewhere.
pub fn load_certificates(keys: &KeyDirectory) -> Vec<(PathBuf, Result<Certificate, Error>)> {
    let load = |path: PathBuf| (path.clone(), Certificate::load(&path));
    let mut certificates: Vec<_> = keys.list_key_files().into_iter().map(load).collect();
    let fingerprints: HashSet<_> =
        certificates.iter().filter_map(|(_, result)| Some(result.as_ref().ok()?.fingerprint.clone())).collect();
    let records = keys.list_recorded_certificates().into_iter().map(load);
    let has_file = |certificate: &Certificate| fingerprints.contains(&certificate.fingerprint);
    certificates.extend(records.filter(|(_, result)| !result.as_ref().is_ok_and(has_file)));
    certificates
}

/// Returns one certificate for each known key that was issued under `name`, in any role.
pub fn find_certificates_by_name(keys: &KeyDirectory, name: &str) -> Vec<Certificate> {
    let mut fingerprints = HashSet::new();
    let certificates = load_certificates(keys).into_iter().flat_map(|(_, result)| result);
    certificates
        .filter(|certificate| certificate.holder.as_ref().is_some_and(|holder| holder.name.as_str() == name))
        .filter(|certificate| fingerprints.insert(certificate.fingerprint.clone()))
        .collect()
}
