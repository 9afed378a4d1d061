//! One machine in QEMU. It is emulated, with no KVM, so that the lab runs the same way inside a virtual machine.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    os::unix::net::UnixStream,
    path::Path,
    process::Command,
};

use outboard_test_support::get_repository_path;
use tempfile::TempDir;

use crate::{
    clock::get_clock_kernel_args,
    config::NODE_MAC,
    disk::Disk,
    drive::DriveMonitor,
    lab::Lab,
    network::add_tap,
    process::{Daemon, Log},
    wait::{get_timeout, wait_for},
};

/// Linux uses these features if the CPU has them, and emulating them is slower than the fallback code.
const CPU_MODEL: &str = "max,la57=off,avx=off,avx2=off,erms=off,fsrm=off";
const FIRMWARE_DIRECTORY: &str = "build/lab/qemu/usr/share/OVMF";
const DEFAULT_DISK_DEVICE: &str = "virtio-blk-pci";

#[derive(Clone, Copy)]
pub enum Boot<'a> {
    /// UEFI, from a virtio disk.
    Disk(&'a Disk),
    /// UEFI, from a disk that is attached as this QEMU device.
    DiskDevice(&'a Disk, &'a str),
    /// UEFI with Secure Boot in setup mode, from a virtio disk.
    SecureBoot(&'a Disk),
    /// The UEFI firmware's PXE client.
    UefiPxe,
    /// The UEFI firmware's PXE client first, and then a virtio disk.
    PxeThenDisk(&'a Disk),
    /// A virtio disk first, and then the UEFI firmware's PXE client.
    DiskThenPxe(&'a Disk),
    /// BIOS, with the network adapter's iPXE ROM.
    BiosIpxe,
}

#[derive(Clone, Copy)]
pub struct Hardware<'a> {
    /// The address of the first network adapter, which is on the bridge `lab`.
    pub mac: &'a str,
    /// Adds an IOMMU, and an adapter with SR-IOV on the bridge `fabric`.
    pub has_fabric_adapter: bool,
    /// Further QEMU arguments, separated by whitespace.
    pub qemu_args: &'a str,
}

impl<'a> Hardware<'a> {
    /// The hardware of `n1`, with further QEMU arguments.
    pub const fn with_args(qemu_args: &'a str) -> Self {
        Self { mac: NODE_MAC, has_fabric_adapter: false, qemu_args }
    }
}

impl Default for Hardware<'_> {
    fn default() -> Self {
        Self::with_args("")
    }
}

/// Returns a command for the QEMU that `make lab-inputs` unpacks, with the lab's directory as its working directory.
pub fn create_qemu_command(lab: &Lab) -> Command {
    let mut qemu = Command::new(get_repository_path("build/lab/qemu/run"));
    qemu.current_dir(&lab.directory).args(["-M", "q35", "-accel", "tcg", "-display", "none"]);
    qemu
}

fn add_fabric_adapter(qemu: &mut Command, name: &str, mac: &str) {
    // The IOMMU covers only the devices that follow it.
    qemu.args(["-device", "intel-iommu,intremap=on,caching-mode=on"]);
    qemu.args(["-device", "pcie-root-port,id=fabric-port,chassis=9"]);
    qemu.args(["-netdev", &format!("tap,id=fabric,ifname={},script=no,downscript=no", add_tap("fabric", name))]);
    qemu.args(["-device", &format!("igb,bus=fabric-port,netdev=fabric,mac=06{}", &mac[2..])]);
}

fn add_network_adapter(qemu: &mut Command, name: &str, mac: &str, boot: Boot) {
    let boot_options = match boot {
        Boot::UefiPxe | Boot::PxeThenDisk(_) => "romfile=,bootindex=0",
        Boot::DiskThenPxe(_) => "romfile=,bootindex=2",
        Boot::BiosIpxe => "bootindex=0",
        _ => "romfile=",
    };
    qemu.args(["-netdev", &format!("tap,id=net,ifname={},script=no,downscript=no", add_tap("lab", name))]);
    qemu.args(["-device", &format!("virtio-net-pci,netdev=net,mac={mac},{boot_options}")]);
}

fn add_firmware(qemu: &mut Command, variables_path: &Path, boot: Boot) {
    let firmware_file = match boot {
        Boot::BiosIpxe => return,
        Boot::SecureBoot(_) => {
            // Only System Management Mode may then write the firmware's variables.
            qemu.args(["-M", "smm=on", "-global", "driver=cfi.pflash01,property=secure,value=on"]);
            "OVMF_CODE_4M.secboot.fd"
        }
        _ => "OVMF_CODE_4M.fd",
    };
    let directory = get_repository_path(FIRMWARE_DIRECTORY);
    fs::copy(directory.join("OVMF_VARS_4M.fd"), variables_path).unwrap();
    for (path, options) in [(&*directory.join(firmware_file), ",readonly=on"), (variables_path, "")] {
        // QEMU reads a doubled comma as a literal one.
        let path = path.display().to_string().replace(',', ",,");
        qemu.args(["-drive", &format!("if=pflash,format=raw,file={path}{options}")]);
    }
}

fn add_boot_disk(qemu: &mut Command, lab: &Lab, boot: Boot, hardware: Hardware) {
    let (disk, device) = match boot {
        Boot::Disk(disk) | Boot::SecureBoot(disk) => (disk, DEFAULT_DISK_DEVICE),
        Boot::PxeThenDisk(disk) | Boot::DiskThenPxe(disk) => (disk, DEFAULT_DISK_DEVICE),
        Boot::DiskDevice(disk, device) => (disk, device),
        Boot::UefiPxe | Boot::BiosIpxe => return,
    };
    let mut kernel_args = get_clock_kernel_args().join(" ");
    // A nested guest's periodic tick then comes 25 times a second. At 250, handling it takes most of the guest's time.
    kernel_args += " kvm.min_timer_period_us=40000";
    if hardware.has_fabric_adapter {
        // The mitigations protect nothing under emulation, and slow each exit from a nested guest.
        kernel_args += " mitigations=off";
    }
    // systemd's EFI stub appends this string to the kernel command line.
    qemu.args(["-smbios", &format!("type=11,value=io.systemd.stub.kernel-cmdline-extra={kernel_args}")]);
    let path = disk.path.strip_prefix(&lab.directory).unwrap().display();
    qemu.args(["-drive", &format!("if=none,id=disk,format=raw,cache=unsafe,discard=unmap,file={path}")]);
    qemu.args(["-device", &format!("{device},drive=disk,bootindex=1")]);
}

pub struct Machine {
    qemu: Daemon,
    /// Outside the lab's directory, whose path may be too long for a socket address.
    socket_directory: TempDir,
}

impl Machine {
    /// Starts QEMU, with the output of the first two serial ports in `{name}.console` and `{name}.ttyS1`.
    pub fn start(lab: &Lab, name: &str, boot: Boot, hardware: Hardware) -> Self {
        let socket_directory = tempfile::tempdir().unwrap();
        let [shell, monitor] = ["shell", "monitor"]
            .map(|socket| format!("unix:{},server=on,wait=off", socket_directory.path().join(socket).display()));
        let mut qemu = create_qemu_command(lab);
        qemu.args(["-m", "1024", "-nodefaults", "-cpu", CPU_MODEL]);
        if hardware.has_fabric_adapter {
            add_fabric_adapter(&mut qemu, name, hardware.mac);
        }
        qemu.args([
            "-serial",
            "stdio",
            "-serial",
            &format!("file:{name}.ttyS1"),
            "-serial",
            &shell,
            "-monitor",
            &monitor,
        ]);
        // Debian 13's OVMF skips PXE if the machine has no entropy source.
        qemu.args(["-device", "virtio-rng-pci", "-device", "VGA"]);
        add_network_adapter(&mut qemu, name, hardware.mac, boot);
        add_firmware(&mut qemu, &lab.directory.join(format!("{name}.vars")), boot);
        qemu.args(hardware.qemu_args.split_whitespace());
        add_boot_disk(&mut qemu, lab, boot, hardware);
        Self { qemu: Daemon::spawn(&mut qemu, &lab.directory.join(format!("{name}.console"))), socket_directory }
    }

    /// The output of the first serial port, and QEMU's own messages.
    pub fn console(&mut self) -> &mut Log {
        &mut self.qemu.log
    }

    /// Waits until the node is configured and has started its services, including the lab's shell.
    #[track_caller]
    pub fn wait_for_shell(&mut self) {
        self.console().expect_line("lab-shell: listening");
    }

    fn connect(&self, socket: &str) -> UnixStream {
        let path = self.socket_directory.path().join(socket);
        let connect = || UnixStream::connect(&path).map_err(|error| error.to_string());
        let stream = wait_for(&format!("QEMU's {socket} socket"), connect);
        stream.set_read_timeout(Some(get_timeout())).unwrap();
        stream
    }

    /// Sends `line` to the node's shell and returns at once. QEMU may discard the line if the stream is dropped early.
    pub fn send_shell_line(&self, line: &str) -> UnixStream {
        let mut stream = self.connect("shell");
        writeln!(stream, "{line}").unwrap();
        stream
    }

    /// Runs `line` in the node's busybox shell. Returns its output, as `Err` if the exit status is not 0.
    pub fn try_run_shell(&self, line: &str) -> Result<String, String> {
        let mut output = String::new();
        let mut reader = BufReader::new(self.send_shell_line(line));
        loop {
            let has_line = reader.read_line(&mut output).is_ok_and(|length| length > 0);
            assert!(has_line, "the node's shell returned no exit status for `{line}`\n{output}");
            if let Some((text, status)) = output.split_once("@@status ") {
                return if status.trim() == "0" { Ok(text.trim().to_owned()) } else { Err(text.to_owned()) };
            }
        }
    }

    #[track_caller]
    pub fn run_shell(&self, line: &str) -> String {
        match self.try_run_shell(line) {
            Ok(output) => output,
            Err(output) => panic!("`{line}` failed on the node\n{output}"),
        }
    }

    /// Waits until the node's kernel log contains `expected`, and returns the matching lines.
    #[track_caller]
    pub fn wait_for_log(&self, expected: &str) -> String {
        let search = format!("dmesg | grep -F '{expected}' || ! dmesg | tail -n 30");
        wait_for(&format!("{expected:?} in the node's log"), || self.try_run_shell(&search))
    }

    /// Runs a command of QEMU's monitor, such as `system_powerdown`, which presses the power button.
    pub fn run_monitor_command(&self, command: &str) {
        let mut stream = self.connect("monitor");
        writeln!(stream, "{command}").unwrap();
        // QEMU echoes the command before it runs it, and would discard it if the socket closed first.
        BufReader::new(stream).lines().map_while(Result::ok).find(|line| line.contains(command));
    }

    /// The result has exclusive use of QEMU's monitor until it is dropped.
    pub fn open_drive_monitor(&self) -> DriveMonitor {
        DriveMonitor(BufReader::new(self.connect("monitor")))
    }

    /// Kills QEMU. The disk keeps exactly the writes that have reached it.
    pub fn simulate_power_failure(mut self) {
        self.qemu.kill();
    }

    #[track_caller]
    pub fn wait_for_exit(&mut self) {
        assert!(self.qemu.wait().success(), "QEMU failed\n{}", self.qemu.log.read_all());
    }
}
