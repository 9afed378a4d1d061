//! The operating system interface of this crate. Tests substitute a mock kernel.

use std::ffi::CString;
use std::fs;
use std::io::{self, Write};
use std::net::{IpAddr, Ipv6Addr};
use std::path::Path;
use std::process::{Command, Stdio};

use std::time::Duration;

use nix::kmod::{DeleteModuleFlags, delete_module};
use rtnetlink::packet_core::{ErrorBuffer, NetlinkBuffer};
use rtnetlink::sys::{Socket, SocketAddr};

pub(crate) const MODPROBE: &str = "/sbin/modprobe";

pub(crate) trait System: Send + Sync {
    /// The directory that contains `sys` and `run`.
    fn root(&self) -> &Path;
    /// Returns each IP address with the name of its interface.
    fn list_addresses(&self) -> Vec<(String, IpAddr)>;
    /// Returns whether any of `targets` answers neighbor discovery on `interface`.
    fn has_neighbor(&self, interface: &str, targets: &[Ipv6Addr]) -> bool;
    /// Writes a sysfs attribute.
    fn write_sysfs(&self, path: &Path, value: &str) -> io::Result<()>;
    /// Sends a netlink request and waits for its acknowledgement.
    fn send_netlink(&self, protocol: isize, message: &[u8]) -> io::Result<()>;
    /// Runs a program. On failure, the error contains its output.
    fn run_command(&self, command: &[&str]) -> io::Result<()>;
    fn unload_module(&self, module: &str) -> io::Result<()>;
    fn sleep(&self, duration: Duration);
}

pub(crate) struct Linux;

impl System for Linux {
    fn root(&self) -> &Path {
        Path::new("/")
    }

    fn list_addresses(&self) -> Vec<(String, IpAddr)> {
        outboard_topology::neighbor::list_interface_addresses()
    }

    fn has_neighbor(&self, interface: &str, targets: &[Ipv6Addr]) -> bool {
        outboard_topology::neighbor::has_neighbor(interface, targets).unwrap_or(false)
    }

    fn write_sysfs(&self, path: &Path, value: &str) -> io::Result<()> {
        fs::File::options().write(true).open(path)?.write_all(value.as_bytes())
    }

    fn send_netlink(&self, protocol: isize, message: &[u8]) -> io::Result<()> {
        let socket = Socket::new(protocol)?;
        socket.send_to(message, &SocketAddr::new(0, 0), 0)?;
        let (reply, _) = socket.recv_from_full()?;
        let payload = NetlinkBuffer::new_checked(&reply).map_err(io::Error::other)?.payload();
        let code = ErrorBuffer::new_checked(payload).map_err(io::Error::other)?.code();
        code.map_or(Ok(()), |code| Err(io::Error::from_raw_os_error(-code.get())))
    }

    fn run_command(&self, command: &[&str]) -> io::Result<()> {
        let output = Command::new(command[0]).args(&command[1..]).stdin(Stdio::null()).output()?;
        if output.status.success() {
            return Ok(());
        }
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        Err(io::Error::other(text.split_whitespace().collect::<Vec<_>>().join(" ")))
    }

    fn unload_module(&self, module: &str) -> io::Result<()> {
        Ok(delete_module(&CString::new(module)?, DeleteModuleFlags::O_NONBLOCK)?)
    }

    fn sleep(&self, duration: Duration) {
        std::thread::sleep(duration);
    }
}
