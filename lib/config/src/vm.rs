//! The keys that describe a virtual machine.

use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;
use std::str::FromStr;

use outboard_types::{Cidr, Guid, InvalidValue, LinkName, Mac, Name, Size};
use outboard_types::{define_validated_string, impl_string_schema, impl_string_serde};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::defaults::constant;
use crate::fabric::{Medium, VfId};
use crate::mig::Profile;

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a [[vm]] table")]
pub struct Vm {
    /// The guest's host name, and its name as a tenant. Its disk is kept under this name.
    pub name: Name,
    /// The node that runs it. After a change, `outboard vm move` brings its disk along.
    pub host: Name,
    /// The qcow2 or raw image that its disk starts from: the name of a file sent with `outboard image push`, or an
    /// `http://` URL for the host to download. Once the disk exists, a change has no effect.
    pub image: ImageSource,
    /// The image's digest, which the host checks before it creates the disk. It is required for a URL.
    pub checksum: Option<Checksum>,
    /// The number of virtual CPUs.
    #[serde(default = "constant::<u16, 2>")]
    #[schemars(range(min = 1, max = 255))]
    pub cpus: u16,
    /// Its memory. The default is 4 GiB.
    #[serde(default = "default_memory")]
    pub memory: Size,
    /// Whether its memory is made of 2 MiB pages.
    #[serde(default)]
    pub huge_pages: bool,
    /// The size of its disk, which takes space only as it is written. It can grow and never shrinks. The default is
    /// 32 GiB, or the image's size if that is more.
    #[serde(default = "default_disk")]
    pub disk: Size,
    /// The firmware that boots it. The default is `"bios"`.
    #[serde(default)]
    pub firmware: Firmware,
    /// The guest's devices, in order, each leased for as long as the VM runs. `{}` is a whole GPU. The guest can use no
    /// others.
    #[serde(default)]
    pub gpus: Vec<Gpu>,
    /// Whether it gets a virtual function of its host's fabric port. By default it does if it has `gpus` and the host
    /// has such a port; with `true` it does not start without one.
    pub vf: Option<bool>,
    /// The host's Ethernet port, bond or VLAN whose network the guest joins. With none, it is behind NAT.
    pub link: Option<LinkName>,
    /// Its static address on `link`, set at its first boot. The default is DHCP.
    pub address: Option<Cidr>,
    /// The default route's next hop, with a static `address`.
    pub gateway: Option<IpAddr>,
    /// Behind NAT, the host's IPv4 port that is forwarded to the guest's SSH server.
    #[schemars(range(min = 1))]
    pub ssh_port: Option<u16>,
    /// Public SSH keys for the image's default user. A change takes effect at its next start.
    #[serde(default)]
    pub ssh_keys: Vec<String>,
    /// The path of a file of cloud-init user data, relative to the cluster file. `outboard image push` and `outboard vm start`
    /// send it to the VM's host alone, so it may hold secrets.
    pub user_data: Option<PathBuf>,
    /// How many VMs with this name have been removed. It distinguishes a VM from an identical earlier one.
    #[serde(skip)]
    pub generation: u32,
}

/// Returns the value that `[[revoked]]` lists once generation `generation` of the VM `name` is removed.
///
/// It has the form of a fingerprint, because revocations are permanent and every release replicates them. So a host
/// detects the removal even if it never ran the config that lacked the VM.
pub fn compute_generation_key(name: &Name, generation: u32) -> String {
    outboard_identity::compute_digest(format!("outboard VM {name}, generation {generation}"))
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table such as { memory = \"20GiB\" }")]
pub struct Gpu {
    /// Makes the device a share of a GPU with this much memory, or a MIG instance with at least as much.
    pub memory: Option<Size>,
    /// Makes the device a MIG instance of this profile.
    pub mig: Option<Profile>,
    /// A share's scheduling weight: its GPU time relative to the other busy shares.
    #[serde(default = "constant::<u32, 1>")]
    #[schemars(range(min = 1, max = 100))]
    pub weight: u32,
    /// A share's scheduling priority. While it has work on the GPU, shares of lower priority wait.
    #[serde(default)]
    #[schemars(range(min = 0, max = 9))]
    pub priority: u32,
    /// Lets a server with `gpu_swap` move the share to host memory while it is idle. Set it on all of the VM's devices,
    /// or on none.
    #[serde(default)]
    pub swappable: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Firmware {
    #[default]
    Bios,
    Uefi,
}

fn default_memory() -> Size {
    Size { mib: 4 << 10 }
}

fn default_disk() -> Size {
    Size { mib: 32 << 10 }
}

impl Vm {
    pub fn requests_vf(&self) -> bool {
        self.vf.unwrap_or(!self.gpus.is_empty())
    }

    /// The MAC of the VM's virtio interface. It differs from that of its virtual function in one bit.
    pub fn mac(&self, cluster: &Name) -> Mac {
        let (VfId::Mac(Mac([a, b, c, d, e, f])) | VfId::Guid(Guid([a, b, c, d, e, f, ..]))) =
            VfId::for_vm(cluster, &self.name, Medium::Ethernet);
        Mac([a ^ 0x04, b, c, d, e, f])
    }
}

define_validated_string!(
    /// The name of an image on a VM host. It is safe as a file name and in QEMU's options.
    ImageName,
    "an image's name",
    "use up to 200 letters, digits and `._+-`, with no directory, such as \"debian-13-generic-amd64.qcow2\"",
    |text| text.len() <= 200
        && text.starts_with(|first: char| first.is_ascii_alphanumeric())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._+-".contains(&byte))
);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ImageSource {
    pub name: ImageName,
    /// The URL that the host downloads it from. `name` is its last path segment.
    pub url: Option<String>,
}

impl FromStr for ImageSource {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        if !text.contains("://") {
            return Ok(Self { name: text.parse()?, url: None });
        }
        let parts = text.strip_prefix("http://").and_then(|rest| rest.rsplit_once('/'));
        match parts.filter(|(prefix, _)| {
            !prefix.is_empty() && prefix.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'@')
        }) {
            Some((_, name)) => Ok(Self { name: name.parse()?, url: Some(text.to_owned()) }),
            None => Err(InvalidValue::new(
                text,
                "a URL that a host can download",
                "write \"http://HOST/PATH/FILE\", or write the file's name and send it with `outboard image push`",
            )),
        }
    }
}

impl fmt::Display for ImageSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.url.as_deref().unwrap_or(self.name.as_str()))
    }
}

define_validated_string!(
    /// A digest, prefixed with its algorithm's name.
    Checksum,
    "a checksum",
    "write \"sha256:\" and 64 hexadecimal digits, or \"sha512:\" and 128",
    |text| text.split_once(':').is_some_and(|(algorithm, digits)| {
        matches!((algorithm, digits.len()), ("sha256", 64) | ("sha512", 128))
            && digits.bytes().all(|byte| byte.is_ascii_hexdigit())
    })
);

impl_string_serde!(ImageSource);
impl_string_schema!(Checksum: "checksum", ImageSource: "image");
