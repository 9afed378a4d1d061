//! Builds QEMU's arguments, as a pure function. No path contains a comma, so nothing needs escaping.

use std::os::fd::RawFd;
use std::path::PathBuf;

use outboard_config::Mac;
use outboard_config::vm::{Firmware, Vm};
use outboard_link::ivshmem::SLICE_SIZE;

pub const PROGRAM: &str = "/usr/bin/qemu-system-x86_64";
pub const UEFI_VARIABLES_TEMPLATE: &str = "/usr/share/OVMF/OVMF_VARS_4M.fd";
const UEFI_CODE: &str = "/usr/share/OVMF/OVMF_CODE_4M.fd";

/// The host resources that were prepared for one run of a VM.
pub struct RunResources {
    pub disk: PathBuf,
    pub uefi_variables: PathBuf,
    /// The seed, and the kit if there is one.
    pub volumes: Vec<PathBuf>,
    /// The backing files of the ivshmem devices.
    pub slices: Vec<PathBuf>,
    pub mac: Mac,
    pub tap: Option<RawFd>,
    pub monitor: RawFd,
    pub console: RawFd,
    pub vf_pci_address: Option<String>,
    pub numa_node: Option<u32>,
    /// The user and group ID that QEMU switches to after opening its files.
    pub uid: u32,
}

/// Each device has a fixed slot, so that its name in the guest does not depend on which others there are.
pub fn build_arguments(vm: &Vm, resources: &RunResources) -> Vec<String> {
    let mut arguments: Vec<String> = ["-S", "-nodefaults", "-no-user-config"].map(Into::into).into();
    let mut add = |option: &str, value: &str| arguments.extend([option.to_owned(), value.to_owned()]);
    add("-name", vm.name.as_str());
    add("-machine", "q35,accel=kvm,memory-backend=memory,sata=off,smbus=off");
    add("-cpu", "host");
    add("-smp", &format!("cores={}", vm.cpus));
    add("-m", &format!("{}M", vm.memory.mib));
    add("-object", &build_memory_backend(vm, resources));
    add("-display", "none");
    add("-action", "shutdown=pause");
    add("-global", "ICH9-LPC.disable_s3=1");
    add("-run-with", &format!("user={0}:{0}", resources.uid));
    add("-sandbox", "on,spawn=deny");
    add("-chardev", &format!("socket,id=monitor,fd={},server=on,wait=off", resources.monitor));
    add("-mon", "chardev=monitor,mode=control");
    add("-chardev", &format!("socket,id=console,fd={},server=on,wait=off", resources.console));
    add("-serial", "chardev:console");
    if vm.firmware == Firmware::Uefi {
        add("-drive", &format!("if=pflash,format=raw,readonly=on,file={UEFI_CODE}"));
        add("-drive", &format!("if=pflash,format=raw,file={}", resources.uefi_variables.display()));
    }
    // Debian's cloud images ask GRUB for a graphical terminal, and reset without a display adapter.
    add("-device", "VGA,addr=0x1");

    let forward = vm.ssh_port.map(|port| format!(",hostfwd=tcp::{port}-:22")).unwrap_or_default();
    let nat = || format!("user,id=lan{forward}");
    add("-netdev", &resources.tap.map_or_else(nat, |tap| format!("tap,id=lan,fd={tap},vhost=on")));
    add("-device", &format!("virtio-net-pci,netdev=lan,mac={},romfile=,addr=0x2", resources.mac));
    add("-device", "virtio-rng-pci,addr=0x3");
    add("-drive", &format!("if=none,id=disk,format=qcow2,discard=unmap,file={}", resources.disk.display()));
    add("-device", "virtio-blk-pci,drive=disk,bootindex=0,addr=0x4");
    for (slot, volume) in (5..).zip(&resources.volumes) {
        add("-drive", &format!("if=none,id=volume{slot},format=raw,readonly=on,file={}", volume.display()));
        add("-device", &format!("virtio-blk-pci,drive=volume{slot},addr={slot:#x}"));
    }
    if let Some(pci) = &resources.vf_pci_address {
        // Behind a root port, the VF appears as the PCI Express device that the guest's driver expects.
        add("-device", "pcie-root-port,id=fabric,chassis=1,hotplug=off,addr=0x8");
        add("-device", &format!("vfio-pci,host={pci},bus=fabric"));
    }
    for (index, slice) in resources.slices.iter().enumerate() {
        let file = format!("mem-path={},size={SLICE_SIZE},share=on", slice.display());
        add("-object", &format!("memory-backend-file,id=slice{index},{file}"));
        add("-device", &format!("ivshmem-plain,memdev=slice{index},multifunction=on,addr=0x9.{index}"));
    }
    arguments
}

fn build_memory_backend(vm: &Vm, resources: &RunResources) -> String {
    let kind = if vm.huge_pages { "memfd,hugetlb=on,hugetlbsize=2M,prealloc=on" } else { "ram" };
    // The policy is `preferred` instead of `bind`, so that a full NUMA node spills over and no guest is OOM-killed.
    let node = resources.numa_node.map(|node| format!(",host-nodes={node},policy=preferred")).unwrap_or_default();
    format!("memory-backend-{kind},id=memory,size={}M{node}", vm.memory.mib)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::parse_vm;

    #[test]
    fn config_keys_map_to_arguments() {
        let mut resources = RunResources {
            disk: "/d".into(),
            uefi_variables: "/u".into(),
            volumes: Vec::new(),
            slices: Vec::new(),
            mac: Mac([2, 0, 0, 0, 0, 1]),
            tap: None,
            monitor: 3,
            console: 4,
            vf_pci_address: None,
            numa_node: None,
            uid: 7,
        };
        let minimal = build_arguments(&parse_vm(""), &resources).join(" ");
        assert!(
            minimal.contains("memory-backend-ram,id=memory,size=4096M ") && minimal.contains("user=7:7"),
            "{minimal}"
        );
        assert!(!["hostfwd", "vfio", "pflash", "ivshmem"].iter().any(|word| minimal.contains(word)), "{minimal}");

        (resources.vf_pci_address, resources.numa_node) = (Some("0000:01:10.0".into()), Some(1));
        let full =
            build_arguments(&parse_vm("cpus = 8\nhuge_pages = true\nfirmware = 'uefi'\nssh_port = 2222"), &resources)
                .join(" ");
        let node = "size=4096M,host-nodes=1,policy=preferred";
        for part in ["cores=8", "hugetlb=on", node, "file=/u", "hostfwd=tcp::2222-:22", "vfio-pci,host=0000:01:10.0"] {
            assert!(full.contains(part), "{part} in {full}");
        }
    }
}
