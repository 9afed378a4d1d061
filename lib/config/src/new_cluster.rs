//! Creating the directory of a new cluster.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use outboard_identity::{Authority, Certificate, Error, Peer, Role, VALIDITY};
use outboard_types::Name;

use crate::file::FILE_NAME;
use crate::key_directory::{KeyDirectory, load_or_issue_node_identity};
use crate::schema::{DEFAULT_GPU_PORT, VERSION};

/// The parameters of a new cluster.
#[derive(Clone, Debug)]
pub struct NewCluster {
    pub name: Name,
    /// The name of the only node, which is this machine.
    pub node: Name,
    pub gpu_port: u16,
}

impl Default for NewCluster {
    fn default() -> Self {
        Self { name: parse_constant_name("outboard"), node: parse_constant_name("local"), gpu_port: DEFAULT_GPU_PORT }
    }
}

fn parse_constant_name(name: &'static str) -> Name {
    name.parse().expect("a constant name is valid")
}

/// Writes `dir/cluster.toml` and the keys in `dir/keys`, and returns the cluster file's path.
///
/// If either exists, nothing is written.
pub fn create_cluster(dir: &Path, cluster: &NewCluster) -> Result<PathBuf, Error> {
    let (file_path, keys) = (dir.join(FILE_NAME), KeyDirectory::in_cluster_dir(dir));
    if let Some(path) = [&file_path, keys.dir()].into_iter().find(|path| path.symlink_metadata().is_ok()) {
        return Err(Error::Exists { path: path.to_owned() });
    }
    write_public_file(&file_path, &render_template(cluster))?;
    generate_keys(&keys, &cluster.name)?;
    // The cluster file belongs in version control, and the keys do not.
    write_public_file(&keys.dir().join(".gitignore"), "*\n")?;
    load_or_issue_node_identity(&keys, &cluster.node)?;
    Ok(file_path)
}

fn write_public_file(path: &Path, text: &str) -> Result<(), Error> {
    let result = fs::create_dir_all(path.with_file_name("")).and_then(|()| fs::write(path, text));
    result.map_err(|source| Error::Write { path: path.to_owned(), source })
}

/// Writes a new root, its node signer and one identity for each role other than node into `keys`. Returns the root.
pub(crate) fn generate_keys(keys: &KeyDirectory, cluster: &Name) -> Result<Authority, Error> {
    let authority = Authority::generate(cluster)?;
    authority.save(&keys.authority_path())?;
    write_public_file(&keys.root_certificate_path(), &authority.root_pem())?;
    authority.issue_node_signer()?.save(&keys.signer_path())?;
    keys.record_certificate(&Certificate::load(&keys.signer_path())?)?;
    let paths = [keys.admin_path(), keys.reader_path(), keys.tenant_path()];
    for (role, path) in [Role::Admin, Role::Reader, Role::Tenant].into_iter().zip(paths) {
        let holder = Peer::new(parse_constant_name(role.as_str()), role);
        keys.issue_identity(&holder, SystemTime::now() + VALIDITY, &path)?;
    }
    Ok(authority)
}

/// Returns a commented cluster file whose only node serves this machine's GPUs on loopback.
fn render_template(NewCluster { name, node, gpu_port }: &NewCluster) -> String {
    format!(
        r#"# An Outboard cluster. Check it with `outboard config check FILE`; docs/reference/config.md lists every key.
# Its keys are in the directory `keys` beside this file.
version = {VERSION}

[cluster]
name = "{name}"

# This machine. Serve its GPUs with `gpu-serverd --config FILE`, and use them with `outboard run --config FILE -- CMD`.
[[node]]
name = "{node}"
role = "gpu-server"
# To serve other machines, write an address or host name that they can reach, and give them this file and
# keys/tenant.pem.
address = "127.0.0.1"
gpu_port = {gpu_port}

# A machine that boots an image from `image-build` finds its entry by MAC address, and uses DHCP unless it has links.
#
# [[node]]
# name = "gpu1"
# role = "both"
# mac = "02:00:00:00:00:01"
#
# [[node.link]]
# name = "lan"
# mac = "02:00:00:00:00:01"
# addresses = ["192.0.2.11/24"]
# gateway = "192.0.2.1"

# A VM runs on a node with the role "vm-host" or "both". Send its image there with `outboard image push FILE`.
#
# [[vm]]
# name = "trainer"
# host = "gpu1"
# image = "debian-13-generic-amd64.qcow2"
# gpus = [{{}}]
"#
    )
}
