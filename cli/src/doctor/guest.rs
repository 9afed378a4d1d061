//! Diagnoses a guest by repeating the client's connection steps as the current user.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::net::UdpSocket;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use outboard_config::fabric::Medium;
use outboard_identity::{Identity, any_node_server_name, describe_tls_error};
use outboard_link::settings::ClientFile;
use outboard_link::{
    AddressWindow, ConnectError, ConnectOptions, LinkKind, ivshmem, query_cuda_version, rdma, resolve_address,
};
use outboard_protocol::handshake::{Library, OpenRequest};

use super::findings::Findings;

const IVSHMEM_MODALIAS: &str = "pci:v00001AF4d00001110";

pub(super) fn diagnose_guest(path: &Path) -> Findings {
    let kit_problems = fs::read_to_string(outboard_kit::PROBLEM_FILE).unwrap_or_default();
    let mut problems = kit_problems.lines().map(str::to_owned).collect();
    if let Err(error) = run_checks(path, &mut problems) {
        problems.push(format!("{error:#}"));
    }
    Findings { name: "this guest".into(), problems, warnings: Vec::from_iter(diagnose_userfaultfd(Path::new("/"))) }
}

/// The client tracks managed and mapped memory through userfaultfd, and is slower without access to it.
fn diagnose_userfaultfd(root: &Path) -> Option<String> {
    let error = File::options().read(true).write(true).open(root.join("dev/userfaultfd")).err()?;
    // With this sysctl, the system call grants the same access as the device.
    if fs::read_to_string(root.join("proc/sys/vm/unprivileged_userfaultfd")).is_ok_and(|value| value.trim() == "1") {
        return None;
    }
    let remedy = match error.kind() {
        ErrorKind::NotFound => "use Linux 6.1 or later, and in a container add the device",
        _ => "install the outboard-client package, or set the device's mode to 0666 with a udev rule",
    };
    Some(format!("cannot open /dev/userfaultfd, so managed and mapped CUDA memory is slower: {error}; {remedy}"))
}

/// Appends to `problems`, and returns an error for a problem that prevents further checks.
fn run_checks(path: &Path, problems: &mut Vec<String>) -> Result<()> {
    let (file, root) = (ClientFile::load(path)?, Path::new("/"));
    let has_ivshmem = list_entries(root.join("sys/bus/pci/devices")).any(|device| {
        fs::read_to_string(device.join("modalias")).is_ok_and(|alias| alias.starts_with(IVSHMEM_MODALIAS))
    });
    if has_ivshmem && !Path::new(ivshmem::HELPER_SOCKET).exists() {
        problems
            .push("no process serves the memory shared with the host; start `outboard ivshmem-helper` as root".into());
    }
    let uses_rdma = file.link.map_or(!has_ivshmem, |link| link == LinkKind::Rdma);
    if uses_rdma {
        problems.extend(diagnose_rdma(root, getrlimit(Resource::RLIMIT_MEMLOCK)?.0));
    }

    let tls = Identity::load(&file.identity)?.client_config()?;
    let probe_server = |server| {
        let request =
            OpenRequest { library: Library::Cuda, window: AddressWindow::default(), ..OpenRequest::default() };
        query_cuda_version(&ConnectOptions {
            server,
            tls: tls.clone(),
            server_name: any_node_server_name(),
            request,
            link: None,
        })
    };
    let mut first_reachable = None;
    for server in &file.servers {
        match probe_server(server) {
            Ok(_) => first_reachable = first_reachable.or(Some(server)),
            Err(ConnectError::Tls(error)) => {
                problems.push(format!("cannot use the server {server}: {}", describe_tls_error(&error)))
            }
            Err(error) => problems.push(format!("cannot use the server {server}: {error}")),
        }
    }
    if let Some(holder) = file.lease.as_ref().filter(|_| first_reachable.is_some()) {
        problems.extend(
            outboard_lease::find_device_groups(&file.servers, &tls, holder).err().map(|error| error.to_string()),
        );
    }
    let Some(server) = first_reachable.filter(|_| uses_rdma) else { return Ok(()) };
    // Connecting a datagram socket sends nothing, but makes the kernel choose the source address that TCP would use.
    let remote = resolve_address(server)?;
    let socket = UdpSocket::bind(if remote.iter().all(|address| address.is_ipv4()) { "0.0.0.0:0" } else { "[::]:0" })?;
    socket.connect(&remote[..])?;
    rdma::list_usable_ports(socket.local_addr()?)
        .map(drop)
        .map_err(|error| anyhow!("{server} cannot be reached by RDMA: {error}"))
}

fn list_entries(directory: PathBuf) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn diagnose_rdma(root: &Path, memlock_limit: u64) -> Vec<String> {
    let mut problems = Vec::new();
    let infiniband =
        outboard_sriov::list_local_ports(root).into_iter().filter(|port| port.medium == Medium::Infiniband);
    let infiniband: Vec<_> = infiniband.collect();
    if let Some(port) = infiniband.first().filter(|_| !infiniband.iter().any(|port| port.is_active())) {
        problems.push(format!(
            "{} is not active; if `outboard doctor` finds nothing on the host, the subnet manager does not activate \
             virtual functions, so run NVIDIA's with `virt_enabled 2`",
            port.name
        ));
    }
    let is_verbs = |path: &PathBuf| path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"uverbs"));
    let devices: Vec<_> = list_entries(root.join("dev/infiniband")).filter(is_verbs).collect();
    for device in &devices {
        if let Err(error) = File::options().read(true).write(true).open(device) {
            problems.push(format!("cannot open {}: {error}; set its mode to 0666", device.display()));
        }
    }
    if !devices.is_empty() && memlock_limit != RLIM_INFINITY {
        problems.push(format!(
            "only {} KiB of memory may be locked, which slows RDMA or prevents it; set memlock to unlimited in \
             /etc/security/limits.d, or LimitMEMLOCK=infinity in a service, and log in again",
            memlock_limit >> 10
        ));
    }
    problems
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn inaccessible_userfaultfd_is_reported() {
        let root = tempfile::tempdir().unwrap();
        let device = root.path().join("dev/userfaultfd");
        assert!(diagnose_userfaultfd(root.path()).unwrap().contains("Linux 6.1"));
        // Not even root can open a directory for writing.
        fs::create_dir_all(&device).unwrap();
        assert!(diagnose_userfaultfd(root.path()).unwrap().contains("udev rule"));
        fs::remove_dir(&device).and_then(|()| fs::write(&device, "")).unwrap();
        assert_eq!(diagnose_userfaultfd(root.path()), None);
    }

    #[test]
    fn rdma_problems_are_reported() {
        let root = tempfile::tempdir().unwrap();
        let write_file = |path: &str, text: &str| {
            fs::create_dir_all(root.path().join(path).parent().unwrap()).unwrap();
            fs::write(root.path().join(path), text).unwrap();
        };
        let address = ["02"; 20].join(":");
        let files = [("type", "32"), ("ifindex", "3"), ("iflink", "3"), ("flags", "0x1003"), ("mtu", "2044")];
        for (file, text) in files.into_iter().chain([("address", &*address), ("device/infiniband/mlx5_0/uevent", "")]) {
            write_file(&format!("sys/class/net/ib0/{file}"), text);
        }
        write_file("sys/class/infiniband/mlx5_0/ports/1/state", "4: ACTIVE\n");
        write_file("dev/infiniband/uverbs0", "");
        assert_eq!(diagnose_rdma(root.path(), RLIM_INFINITY), [""; 0]);

        write_file("sys/class/infiniband/mlx5_0/ports/1/state", "1: DOWN\n");
        // Not even root can open a directory for writing.
        write_file("dev/infiniband/uverbs1/file", "");
        let problems = diagnose_rdma(root.path(), 8 << 20);
        let [down, inaccessible, limit] = &problems[..] else { panic!("{problems:?}") };
        assert!(
            down.starts_with("ib0 is not active") && inaccessible.contains("uverbs1") && limit.contains("8192 KiB")
        );
    }
}
