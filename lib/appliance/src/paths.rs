//! Fixed paths in a node's file system, and paths relative to the running program.

/// The root image of a netbooted node, in its initrd.
pub const RAM_ROOT: &str = "/root.img";
/// The mount point of the EFI partition. On a netbooted node it holds the files that the server sent.
pub const BOOT_DIR: &str = "/boot";
/// The cluster file as flashed, edited manually or served.
pub const BOOT_CONFIG: &str = "/boot/cluster.toml";
/// In a generic image, the file with the URL of the server at which the node enrolls.
pub const ENROLLMENT_SERVER: &str = "/boot/enrollment-server";
/// The mount point of the state partition.
pub const STATE_MOUNT: &str = "/var";
/// Persistent state. It is in memory if the node has no disk.
pub const STATE_DIR: &str = "/var/lib/outboard";
/// The active config and the node's identity, which `noded` writes for the other services.
pub const RUN_DIR: &str = "/run/outboard";
/// The active cluster file.
pub const RUN_CONFIG: &str = "/run/outboard/cluster.toml";
/// The image's name and version, in os-release(5) format.
pub const VERSION_FILE: &str = "/etc/os-release";
/// The image's services; see [`crate::services`].
pub const SERVICES: &str = "/etc/outboard/services.json";
/// Modules that no device alias selects, one name per line.
pub const MODULES: &str = "/etc/outboard/modules";
/// Exists when the image holds NVIDIA's kernel modules, and names their version.
pub const NVIDIA_VERSION: &str = "/etc/outboard/nvidia-version";
/// NVIDIA's Fabric Manager and its configuration.
pub const FABRIC_MANAGER: &str = "/usr/bin/nv-fabricmanager";
pub const FABRIC_MANAGER_CONFIG: &str = "/etc/fabricmanager.cfg";
/// NVIDIA's NVLink Subnet Manager and its configuration, at the paths that the configuration itself assumes.
pub const NVLSM: &str = "/opt/nvidia/nvlsm/sbin/nvlsm";
pub const NVLSM_CONFIG: &str = "/usr/share/nvidia/nvlsm/nvlsm.conf";
/// See [`crate::control`].
pub const CONTROL_SOCKET: &str = "/run/initd/control";
/// See [`crate::notify`].
pub const NOTIFY_SOCKET: &str = "/run/initd/notify";
/// Links to each slot's device, and to the running slot; see [`crate::slots`]. A netbooted node has none.
pub const SLOTS_DIR: &str = "/run/initd/slots";
/// A link to the boot disk's device. A netbooted node has none.
pub const BOOT_DISK: &str = "/run/initd/boot-disk";
/// Holds the error message if the node has a disk but could not mount its state partition.
pub const STATE_FAULT: &str = "/run/initd/state-fault";
/// The firmware's variables, which are mounted read-only.
pub const EFI_VARIABLES: &str = "/sys/firmware/efi/efivars";
/// Repairs the EFI partition.
pub const FSCK_FAT: &str = "/usr/sbin/fsck.fat";
/// kmod's loader. The kernel runs it too, as `/sbin/modprobe`.
pub const MODPROBE: &str = "/usr/sbin/modprobe";
/// The target of the link `/etc/machine-id`.
pub const MACHINE_ID: &str = "/run/machine-id";
/// The client libraries on a VM host, for its guests. The directory is in no search path, because the host may have
/// NVIDIA's libraries too.
pub const CLIENT_DIR: &str = "/usr/lib/outboard/client";

/// Returns the directory of the client that ships with this program: the `lib` directory next to its `bin`.
pub fn find_client_library_directory() -> std::io::Result<std::path::PathBuf> {
    let mut directory = std::env::current_exe()?;
    directory.pop();
    Ok(directory.with_file_name("lib"))
}
