//! The keys that `image-build` reads. A node sees a change to them only in a new image.

use std::collections::BTreeMap;
use std::path::PathBuf;

use outboard_types::Name;
use schemars::JsonSchema;
use serde::Deserialize;

#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "an [image] table")]
pub struct Image {
    /// NVIDIA's driver for GPU servers: the path of a `.run` file, or `"debian"` for Debian's packages, whose driver
    /// 550 is too old for programs that are built for CUDA 13.
    pub nvidia: Option<String>,
    /// Whether to build the closed kernel modules, which GPUs older than Turing need, instead of the open ones.
    pub nvidia_proprietary: bool,
    /// The path of NVIDIA's Fabric Manager archive or package, which HGX boards need. Before driver 620, its version must
    /// be the driver's.
    pub fabric_manager: Option<PathBuf>,
    /// The path of NVIDIA's NVLink Subnet Manager archive or package, which HGX B200 and later boards also need.
    pub nvlsm: Option<PathBuf>,
    /// The directory of the Secure Boot keys that sign the boot loader, the kernel and NVIDIA's modules.
    /// `image-build secure-boot-keys` creates one.
    pub secure_boot: Option<PathBuf>,
    /// One-line apt sources, instead of Debian's own mirrors.
    pub apt_sources: Vec<String>,
    /// Additional Debian packages to take libraries and firmware from.
    pub packages: Vec<String>,
    /// Additional kernel modules to include and to load at boot.
    pub modules: Vec<String>,
    /// Additional kernel command-line arguments.
    pub kernel_args: Vec<String>,
    /// Files and directories to add: each absolute path in the image, with its path on this machine.
    pub files: BTreeMap<PathBuf, PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a [[service]] table")]
pub struct Service {
    /// The service's name in logs and status.
    pub name: Name,
    /// The program's absolute path in the image, then its arguments. They are not interpreted by a shell.
    pub command: Vec<String>,
    /// Its files and directories, as in `image.files`.
    #[serde(default)]
    pub files: BTreeMap<PathBuf, PathBuf>,
    /// Its environment variables. Every node and reader can see the cluster file, so put no secret here.
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    /// The nodes that run it. With none, all do.
    #[serde(default)]
    pub nodes: Vec<Name>,
    /// Whether it reports readiness by sending `READY=1` to `$NOTIFY_SOCKET`.
    #[serde(default)]
    pub notify: bool,
}

impl Service {
    pub fn runs_on(&self, node: &Name) -> bool {
        self.nodes.is_empty() || self.nodes.contains(node)
    }
}
