//! The volume with the client, the tenant identity, the RDMA libraries and the script that installs them.

use std::fs;
use std::path::{Path, PathBuf};

use outboard_config::fabric::{Medium, VfId, derive_node_address};
use outboard_config::{Config, Endpoint, Name, Node};
use outboard_link::settings::ClientFile;

use crate::error::Error;
use crate::volume::Volume;

/// The file in which `set-up-vf.sh` saves its problems, one per line.
pub const PROBLEM_FILE: &str = "/run/outboard/kit-problems";
const IDENTITY_FILE: &str = "tenant.pem";
const VERBS_LIBRARIES: [&str; 3] = ["libibverbs.so.1", "libnl-3.so.200", "libnl-route-3.so.200"];
/// Every RDMA program loads all installed providers, so the kit has only those for adapters with VFs.
const PROVIDERS: [&str; 6] = ["libbnxt_re", "libirdma", "libmlx4", "libmlx5", "libqedr", "librxe"];

/// The locations of the kit's files on this machine.
pub struct KitSources {
    /// The `outboard` executable.
    pub program: PathBuf,
    /// The directory of the client's two libraries.
    pub client: PathBuf,
    /// The directory of `libibverbs.so.1`. If the library is absent, the guest needs its own copy.
    pub verbs: PathBuf,
}

impl KitSources {
    pub fn new(program: PathBuf, client: PathBuf) -> Self {
        Self { program, client, verbs: "/usr/lib/x86_64-linux-gnu".into() }
    }
}

/// The guest's virtual function on the fabric.
#[derive(Clone, Copy, Debug)]
pub struct GuestVf {
    pub id: VfId,
    pub mtu: Option<u32>,
    pub soft_roce: bool,
}

pub struct Kit<'a> {
    pub cluster: &'a Name,
    /// The contents of a tenant's key file.
    pub identity: &'a str,
    /// The lease holder whose devices the guest uses. With `None`, the guest uses the unleased GPUs.
    pub lease: Option<&'a Name>,
    /// In the order that the client tries them.
    pub servers: Vec<Endpoint>,
    pub vf: Option<GuestVf>,
    /// Whether the guest has ivshmem devices.
    pub shared_memory: bool,
}

/// Returns the endpoints at which a guest reaches `nodes`: first their addresses on `fabric`, then their ordinary ones.
pub fn list_server_endpoints(config: &Config, nodes: &[&Node], fabric: Option<Medium>) -> Vec<Endpoint> {
    let on_fabric = |node: &&Node| {
        let host = derive_node_address(&config.cluster.name, &node.name, fabric?).0.addr().into();
        Some(Endpoint { host, port: node.gpu_port })
    };
    let reachable = || nodes.iter().filter(|node| !node.host().is_loopback());
    reachable().filter_map(on_fabric).chain(reachable().map(|node| node.gpu_endpoint())).collect()
}

fn read_source(path: PathBuf) -> Result<Vec<u8>, Error> {
    fs::read(&path).map_err(|source| Error::Source { path, source })
}

impl Kit<'_> {
    pub fn build_volume(&self, sources: &KitSources) -> Result<Volume, Error> {
        if self.servers.is_empty() {
            return Err(Error::NoServer);
        }
        let mut volume = Volume::new(b"OUTBOARDKIT");
        volume.add("install.sh", include_str!("install.sh"));
        volume.add("ivshmem.service", include_str!("ivshmem.service"));
        volume.add("userfaultfd.rules", include_str!("70-outboard-userfaultfd.rules"));
        volume.add("settings", self.render_settings());
        volume.add(IDENTITY_FILE, self.identity);
        volume.add("client.toml", self.render_client_file(|_| true));
        volume.add("outboard", read_source(sources.program.clone())?);
        for name in ["libcuda.so.1", "libnvidia-ml.so.1"] {
            volume.add(name, read_source(sources.client.join(name))?);
        }
        if let Some(vf) = self.vf {
            let fabric = vf.id.address(self.cluster).0;
            let is_off_fabric = |server: &&Endpoint| server.host.ip().is_none_or(|ip| !fabric.contains(&ip));
            volume.add("client-no-fabric.toml", self.render_client_file(is_off_fabric));
            volume.add("set-up-vf.sh", include_str!("set-up-vf.sh"));
            for name in list_verbs_files(&sources.verbs) {
                volume.add(name.trim_start_matches("libibverbs/"), read_source(sources.verbs.join(&name))?);
            }
        }
        Ok(volume)
    }

    fn render_client_file(&self, is_included: impl Fn(&&Endpoint) -> bool) -> String {
        let servers = self.servers.iter().filter(is_included).map(Endpoint::to_string).collect();
        let lease = self.lease.map(Name::to_string);
        ClientFile { servers, identity: IDENTITY_FILE.into(), link: None, lease }.to_toml()
    }

    /// Renders the shell variables for the scripts. Every value is an address, a number or a constant, so none needs
    /// quoting.
    fn render_settings(&self) -> String {
        let flag = |is_set: bool| if is_set { "yes" } else { "" };
        let format_vf = |value: &dyn Fn(GuestVf) -> Option<String>| self.vf.and_then(value).unwrap_or_default();
        let soft_roce = self.vf.is_some_and(|vf| vf.soft_roce);
        let modules = match self.vf.map(|vf| vf.id.medium()) {
            Some(Medium::Infiniband) => "ib_ipoib",
            _ if soft_roce => "rdma_rxe",
            _ => "",
        };
        format!(
            "FUNCTION={}\nADDRESS={}\nMTU={}\nMODULES={modules}\nSOFT_ROCE={}\nSHARED_MEMORY={}\n",
            format_vf(&|vf| Some(vf.id.to_string())),
            format_vf(&|vf| Some(vf.id.address(self.cluster).to_string())),
            format_vf(&|vf| Some(vf.mtu?.to_string())),
            flag(soft_roce),
            flag(self.shared_memory),
        )
    }
}

/// Returns the paths of rdma-core's files relative to `directory`, or an empty list if no provider is installed.
fn list_verbs_files(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory.join("libibverbs")).into_iter().flatten().flatten();
    let is_supported = |name: &String| name.split_once("-rdmav").is_some_and(|(driver, _)| PROVIDERS.contains(&driver));
    let providers = entries.filter_map(|entry| entry.file_name().into_string().ok()).filter(is_supported);
    let mut files: Vec<String> = providers.map(|name| format!("libibverbs/{name}")).collect();
    if !files.is_empty() {
        files.extend(VERBS_LIBRARIES.map(str::to_owned));
    }
    files
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_config() -> Config {
        let nodes = "{ name = 'a', role = 'gpu-server', address = '10.0.0.1', gpu_port = 1 }, \
            { name = 'b', role = 'both' }, { name = 'c', role = 'gpu-server', address = '127.0.0.1' }";
        Config::parse(&format!("cluster.name = 'lab'\nnode = [{nodes}]")).unwrap()
    }

    #[test]
    fn endpoints_list_fabric_first_without_loopback() {
        let config = create_config();
        let nodes: Vec<&Node> = config.gpu_servers().collect();
        let list =
            |fabric| list_server_endpoints(&config, &nodes, fabric).iter().map(Endpoint::to_string).collect::<Vec<_>>();
        assert_eq!(list(None), ["10.0.0.1:1", "b:7470"]);
        let address =
            |index: usize| derive_node_address(&config.cluster.name, &nodes[index].name, Medium::Infiniband).0.addr();
        let expected = [&format!("[{}]:1", address(0)), &format!("[{}]:7470", address(1)), "10.0.0.1:1", "b:7470"];
        assert_eq!(list(Some(Medium::Infiniband)), expected);
    }

    #[test]
    fn rdma_files_require_a_vf() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().to_owned();
        fs::create_dir(path.join("libibverbs")).unwrap();
        let others = ["outboard", "libcuda.so.1", "libibverbs/libmlx5-rdmav57.so", "libibverbs/libefa-rdmav57.so"];
        VERBS_LIBRARIES.iter().chain(&others).for_each(|name| fs::write(path.join(name), name).unwrap());
        let sources = KitSources { program: path.join("outboard"), client: path.clone(), verbs: path.clone() };
        let config = create_config();
        let (cluster, servers) = (&config.cluster.name, vec![config.nodes[0].gpu_endpoint()]);
        let mut kit = Kit { cluster, identity: "key", lease: None, servers, vf: None, shared_memory: false };
        assert!(kit.build_volume(&sources).is_err_and(|error| error.to_string().contains("libnvidia-ml.so.1")));

        fs::write(path.join("libnvidia-ml.so.1"), "").unwrap();
        assert!(!kit.build_volume(&sources).unwrap().files.contains_key("libibverbs.so.1"));
        let id = VfId::Guid("0x0200000000000abc".parse().unwrap());
        kit.vf = Some(GuestVf { id, mtu: None, soft_roce: false });
        kit.servers = list_server_endpoints(&config, &[&config.nodes[0]], Some(Medium::Infiniband));
        let files = kit.build_volume(&sources).unwrap().files;
        let has_fabric_address = |name: &str| str::from_utf8(&files[name]).unwrap().contains("[fd");
        assert_eq!(["client.toml", "client-no-fabric.toml"].map(has_fabric_address), [true, false]);
        assert!(files.contains_key("libmlx5-rdmav57.so") && !files.contains_key("libefa-rdmav57.so"));
        let expected_prefix =
            format!("FUNCTION=02:00:00:00:00:00:0a:bc\nADDRESS={}\nMTU=\nMODULES=ib_ipoib\n", id.address(cluster));
        assert!(files["settings"].starts_with(expected_prefix.as_bytes()));
    }
}
