//! Container Device Interface specs that give a container the CUDA client.

use std::path::Path;

use outboard_lease::LEASE_VARIABLE;
use outboard_link::settings::ClientFile;
use serde_json::{Value, json};

pub const LIBRARY_NAMES: [&str; 4] = ["libcuda.so.1", "libcuda.so", "libnvidia-ml.so.1", "libnvidia-ml.so"];
pub const USERFAULTFD_PATH: &str = "/dev/userfaultfd";
/// The newest version that the Podman of Debian 12 reads.
const CDI_VERSION: &str = "0.5.0";
/// The default search directories of the dynamic loader on Debian and Red Hat, and the driver directory of NVIDIA's
/// images. Setting `LD_LIBRARY_PATH` instead would override the image's value.
const LIBRARY_DIRECTORIES: [&str; 3] = ["/usr/lib/x86_64-linux-gnu", "/usr/lib64", "/usr/local/nvidia/lib64"];
const CONTAINER_IDENTITY_PATH: &str = "/etc/outboard/tenant.pem";

pub fn build_spec(kind: &str, devices: &[Value]) -> Value {
    json!({ "cdiVersion": CDI_VERSION, "kind": kind, "devices": devices })
}

/// Returns the device `name`, which provides the libraries in `client_directory` and the settings in `client`. A runtime
/// refuses to start a container if `has_userfaultfd` is set and the host lacks that device.
pub fn build_client_device(name: &str, client: &ClientFile, client_directory: &Path, has_userfaultfd: bool) -> Value {
    let build_mount = |host_path: &Path, container_path: String| {
        let options = ["ro", "nosuid", "nodev", "bind"];
        json!({ "hostPath": host_path.to_string_lossy(), "containerPath": container_path, "options": options })
    };
    let library_mounts = LIBRARY_DIRECTORIES.into_iter().flat_map(|directory| {
        LIBRARY_NAMES.map(|name| build_mount(&client_directory.join(name), format!("{directory}/{name}")))
    });
    let mounts: Vec<_> =
        library_mounts.chain([build_mount(&client.identity, CONTAINER_IDENTITY_PATH.into())]).collect();

    let mut environment = vec![
        format!("OUTBOARD_SERVER={}", client.servers.join(",")),
        format!("OUTBOARD_IDENTITY={CONTAINER_IDENTITY_PATH}"),
    ];
    environment.extend(client.link.map(|link| format!("OUTBOARD_LINK={link}")));
    environment.extend(client.lease.as_ref().map(|holder| format!("{LEASE_VARIABLE}={holder}")));

    let mut device = json!({ "name": name, "containerEdits": { "env": environment, "mounts": mounts } });
    if has_userfaultfd {
        device["containerEdits"]["deviceNodes"] =
            json!([{ "path": USERFAULTFD_PATH, "fileMode": 0o666, "permissions": "rw" }]);
    }
    device
}
