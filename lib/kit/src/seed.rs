//! The volume of cloud-init's NoCloud data source. Its YAML files are written as JSON, which escapes any user text.

use std::fs::File;
use std::io::{self, Read};
use std::net::IpAddr;
use std::path::Path;

use outboard_config::vm::Vm;
use outboard_config::{Cidr, Config, Mac, Name};
use serde_json::{Value, json};

use crate::error::Error;
use crate::volume::Volume;

/// The vendor data is a boot hook instead of `bootcmd`, which the same key in the user data would replace.
const BOOT_HOOK_HEADER: &str = include_str!("hook-header");
/// Vendor data that only installs the kit, for a guest that has a seed of its own.
pub const VENDOR_DATA: &str = concat!(include_str!("hook-header"), include_str!("kit-hook"));
pub const MAX_USER_DATA: usize = 1 << 20;

pub struct Seed<'a> {
    pub cluster: &'a Name,
    pub name: &'a Name,
    pub ssh_keys: &'a [String],
    pub user_data: &'a [u8],
    /// With `None`, cloud-init uses DHCP on the first interface.
    pub network: Option<GuestNetwork<'a>>,
    pub has_kit: bool,
}

/// The configuration of the guest's non-fabric interface.
pub struct GuestNetwork<'a> {
    mac: Mac,
    address: Option<Cidr>,
    gateway: Option<IpAddr>,
    dns: &'a [IpAddr],
}

impl<'a> GuestNetwork<'a> {
    pub fn for_vm(vm: &Vm, config: &'a Config) -> Self {
        Self { mac: vm.mac(&config.cluster.name), address: vm.address, gateway: vm.gateway, dns: &config.cluster.dns }
    }

    /// Returns cloud-init's network config version 1, which cloud-init translates for every distribution.
    fn to_json(&self) -> Value {
        let mut subnet = match self.address {
            None => json!({ "type": "dhcp" }),
            Some(address) => {
                let kind = if address.0.addr().is_ipv4() { "static" } else { "static6" };
                json!({ "type": kind, "address": address, "dns_nameservers": self.dns })
            }
        };
        if let Some(gateway) = self.gateway {
            subnet["gateway"] = json!(gateway);
        }
        let interface = json!({ "type": "physical", "name": "lan0", "mac_address": self.mac, "subnets": [subnet] });
        json!({ "version": 1, "config": [interface] })
    }
}

/// YAML does not combine `\u` surrogate pairs, so non-ASCII characters are written unescaped.
fn to_yaml(value: &Value) -> String {
    format!("{value:#}\n")
}

impl Seed<'_> {
    pub fn build_volume(&self) -> Volume {
        let mut volume = Volume::new(b"CIDATA     ");
        // A changed instance ID would make cloud-init repeat the first-boot setup and replace the SSH host keys.
        let id = format!("{}.{}", self.name, self.cluster);
        let keys: Vec<&str> = self.ssh_keys.iter().map(|key| key.trim()).collect();
        volume
            .add("meta-data", to_yaml(&json!({ "instance-id": id, "local-hostname": self.name, "public-keys": keys })));
        volume.add("user-data", self.user_data);
        if let Some(network) = &self.network {
            volume.add("network-config", to_yaml(&network.to_json()));
        }
        volume.add("ssh-keys", keys.iter().map(|key| format!("{key}\n")).collect::<String>());
        volume.add("update-ssh-keys.sh", include_str!("update-ssh-keys.sh"));
        let kit_hook = if self.has_kit { include_str!("kit-hook") } else { "" };
        volume.add("vendor-data", [BOOT_HOOK_HEADER, include_str!("ssh-keys-hook"), kit_hook].concat());
        volume
    }
}

/// Reads a user data file. cloud-init detects the format from the first bytes, so a byte-order mark is removed.
pub fn read_user_data(path: &Path) -> Result<Vec<u8>, Error> {
    let read = || {
        let mut bytes = Vec::new();
        File::open(path)?.take(MAX_USER_DATA as u64 + 1).read_to_end(&mut bytes)?;
        if bytes.len() > MAX_USER_DATA {
            return Err(io::Error::other(format!("the file is larger than the limit of {MAX_USER_DATA} bytes")));
        }
        if bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff") {
            return Err(io::Error::other("the file is UTF-16 text; save it as UTF-8"));
        }
        Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).to_vec())
    };
    read().map_err(|source| Error::UserData { path: path.to_owned(), source })
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn seed_preserves_user_text() {
        let config = Config::parse(
            "cluster = { name = 'lab', dns = ['10.0.0.2'] }\nnode = [{ name = 'h', role = 'both' }]\n[[vm]]\n\
             name = 'no'\nhost = 'h'\nimage = 'a'\nlink = 'lan'\naddress = '10.0.0.9/24'\ngateway = '10.0.0.1'\n\
             ssh_keys = ['ssh-ed25519 AAAA \"me\": #1']",
        )
        .unwrap();
        let vm = &config.vms[0];
        let seed = Seed {
            cluster: &config.cluster.name,
            name: &vm.name,
            ssh_keys: &vm.ssh_keys,
            user_data: b"\x1f\x8b\0",
            network: Some(GuestNetwork::for_vm(vm, &config)),
            has_kit: false,
        };
        let files = seed.build_volume().files;
        let read = |name: &str| serde_json::from_slice::<Value>(&files[name]).unwrap();
        let meta = json!({ "instance-id": "no.lab", "local-hostname": "no", "public-keys": vm.ssh_keys });
        assert_eq!(read("meta-data"), meta);
        let subnet = json!({ "type": "static", "address": "10.0.0.9/24", "gateway": "10.0.0.1", "dns_nameservers": ["10.0.0.2"] });
        assert_eq!(read("network-config")["config"][0]["subnets"][0], subnet);
        assert_eq!(files["user-data"], seed.user_data);
        assert!(!str::from_utf8(&files["vendor-data"]).unwrap().contains("OUTBOARDKIT"));
    }

    #[test]
    fn user_data_encoding_and_size_are_checked() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let read = |bytes: &[u8]| fs::write(&file, bytes).map(|()| read_user_data(file.path())).unwrap();
        assert_eq!(read("\u{feff}#cloud-config\r\n".as_bytes()).unwrap(), b"#cloud-config\r\n");
        assert!(format!("{:?}", read(b"\xff\xfe#\0")).contains("UTF-16"));
        assert!(format!("{:?}", read(&vec![b'#'; MAX_USER_DATA + 1])).contains("larger than"));
    }
}
