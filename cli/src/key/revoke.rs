//! `outboard key revoke`

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use outboard_config::revoked::is_fingerprint;
use outboard_config::{ClusterFile, Config, Name};
use outboard_identity::{Certificate, Role};

use super::inventory::{find_certificates_by_name, load_certificates};
use crate::cluster::load_cluster_file;

#[derive(clap::Args)]
pub struct Args {
    /// A copy of the key file, or its fingerprint
    #[arg(required_unless_present = "name", conflicts_with = "name")]
    key: Option<String>,
    /// Revoke every key on record that was issued under this name
    #[arg(long)]
    name: Option<Name>,
    /// With --name, revoke only the keys with this role
    #[arg(long, requires = "name")]
    role: Option<Role>,
    /// The cluster file
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

/// A fingerprint, and a description of its holder if that is known.
pub type KeyToRevoke = (String, Option<String>);

pub fn describe_key(certificate: &Certificate) -> KeyToRevoke {
    (certificate.fingerprint.clone(), Some(certificate.describe_holder()))
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let file = load_cluster_file(args.config.as_deref())?;
    let keys = match (&args.name, &args.key) {
        (Some(name), _) => find_keys_by_name(&file, name, args.role)?,
        (None, key) => vec![resolve_key(&file, key.as_deref().unwrap_or_default())?],
    };
    let path = file.path.display();
    let tables = format_revoked_tables(&file.config, &keys);
    if !tables.is_empty() {
        let append_error = || format!("cannot add this to {path}; add it manually:\n{tables}");
        Config::parse(&format!("{}{tables}", file.text)).with_context(append_error)?;
        let output = File::options().append(true).open(&file.path);
        output.and_then(|mut output| output.write_all(tables.as_bytes())).with_context(append_error)?;
    }
    for (fingerprint, _) in &keys {
        println!("{path} lists the key {fingerprint:.16} as revoked.");
    }
    println!("Run `outboard config apply` to revoke permanently.");
    Ok(ExitCode::SUCCESS)
}

/// Returns a `[[revoked]]` table for each of `keys` that `config` lacks.
pub fn format_revoked_tables(config: &Config, keys: &[KeyToRevoke]) -> String {
    let format_table = |(fingerprint, holder): &KeyToRevoke| {
        // Control characters aside, a JSON string is also a TOML string.
        let quote = |text: &String| serde_json::Value::from(text.replace(char::is_control, " "));
        let holder = holder.as_ref().map(|holder| format!("holder = {}\n", quote(holder))).unwrap_or_default();
        format!("\n[[revoked]]\nkey = \"{fingerprint}\"\n{holder}")
    };
    keys.iter().filter(|(fingerprint, _)| !config.is_revoked(fingerprint)).map(format_table).collect()
}

fn find_keys_by_name(file: &ClusterFile, name: &Name, role: Option<Role>) -> Result<Vec<KeyToRevoke>> {
    let get_role = |certificate: &Certificate| certificate.holder.as_ref().map(|holder| holder.role);
    let mut certificates = find_certificates_by_name(&file.keys(), name.as_str());
    certificates.retain(|certificate| role.is_none() || get_role(certificate) == role);
    ensure!(!certificates.is_empty(), "no matching key of {name} is on record; see `outboard key list`");
    // A revocation is permanent, and a node may have the same name as a person.
    let has_one_role = certificates.iter().all(|certificate| get_role(certificate) == get_role(&certificates[0]));
    ensure!(has_one_role, "{name} has keys with several roles; run this command with --role for each");
    Ok(certificates.iter().map(describe_key).collect())
}

/// `key` is a fingerprint or a path.
fn resolve_key(file: &ClusterFile, key: &str) -> Result<KeyToRevoke> {
    let keys = file.keys();
    let certificate = if is_fingerprint(key) {
        // The root key may be stored elsewhere, but its certificate is here.
        let root = Certificate::load(&keys.root_certificate_path());
        let mut known = load_certificates(&keys).into_iter().map(|(_, result)| result).chain([root]).flatten();
        known.find(|certificate| certificate.fingerprint.eq_ignore_ascii_case(key))
    } else {
        Some(Certificate::load(key.as_ref())?)
    };
    let Some(certificate) = certificate else {
        eprintln!("No file in {} has this key, so check the fingerprint for a typo.", keys.dir().display());
        return Ok((key.to_ascii_lowercase(), None));
    };
    ensure!(!certificate.is_root, "{key} is the cluster's root, which `outboard key rotate-root` replaces");
    Ok(describe_key(&certificate))
}
