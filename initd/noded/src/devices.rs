//! Loads drivers for the devices that are present at boot, and for hot-plugged ones.

use std::collections::BTreeSet;
use std::os::fd::{AsRawFd, OwnedFd};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::sys::socket::{AddressFamily, MsgFlags, NetlinkAddr, SockFlag, SockProtocol, SockType, bind, recv, socket};
use outboard_appliance::{modules, nvidia};

use crate::event::{Event, EventSender};
use crate::status::Subsystem;

/// The multicast group on which the kernel sends uevents.
const UEVENT_GROUP: u32 = 1;
const NVIDIA_PCI_ALIAS: &str = "pci:v000010DE";

/// Blocks for as long as `noded` runs.
pub fn run_module_loader(events: &EventSender) {
    // Listening starts before the first scan, so that no device can appear between the two.
    let uevents = open_uevent_socket().context("cannot listen for new devices");
    let mut attempted_aliases = BTreeSet::new();
    let mut load_new_aliases = |mut aliases: BTreeSet<String>| {
        aliases.retain(|alias| attempted_aliases.insert(alias.clone()));
        if !aliases.is_empty() {
            events.send_result(Subsystem::Modules, modules::load_available(&aliases).map_err(Into::into));
        }
        !aliases.is_empty()
    };
    let prepare_gpus = || events.send_result(Subsystem::Nvidia, nvidia::prepare_driver().map_err(Into::into));

    load_new_aliases(modules::read_configured_modules().into_iter().collect());
    // A bus's driver reveals the devices on that bus.
    while load_new_aliases(modules::list_device_aliases()) {}
    prepare_gpus();
    events.send(Event::DevicesReady);

    let handle_uevents = |uevents: OwnedFd| -> Result<()> {
        loop {
            let aliases = receive_added_aliases(&uevents).context("cannot read the kernel's device events")?;
            let gpu_added = aliases.iter().any(|alias| alias.starts_with(NVIDIA_PCI_ALIAS));
            load_new_aliases(aliases);
            if gpu_added {
                prepare_gpus();
            }
        }
    };
    events.send_result(Subsystem::Modules, uevents.and_then(handle_uevents));
}

fn open_uevent_socket() -> nix::Result<OwnedFd> {
    let protocol = SockProtocol::NetlinkKObjectUEvent;
    let uevents = socket(AddressFamily::Netlink, SockType::Datagram, SockFlag::SOCK_CLOEXEC, protocol)?;
    bind(uevents.as_raw_fd(), &NetlinkAddr::new(0, UEVENT_GROUP))?;
    Ok(uevents)
}

/// Waits for a uevent, then reads all that are queued, so that one modprobe process handles a burst.
fn receive_added_aliases(uevents: &OwnedFd) -> nix::Result<BTreeSet<String>> {
    let (mut aliases, mut flags, mut buffer) = (BTreeSet::new(), MsgFlags::empty(), [0; 8192]);
    loop {
        match recv(uevents.as_raw_fd(), &mut buffer, flags) {
            Ok(length) => {
                aliases.extend(parse_added_alias(&String::from_utf8_lossy(&buffer[..length])).map(str::to_owned))
            }
            Err(Errno::ENOBUFS) => aliases.append(&mut modules::list_device_aliases()),
            Err(Errno::EAGAIN | Errno::EINTR) => return Ok(aliases),
            Err(error) => return Err(error),
        }
        flags = MsgFlags::MSG_DONTWAIT;
    }
}

/// A uevent is `ACTION@PATH` and then `KEY=VALUE` fields, each ending in NUL.
fn parse_added_alias(uevent: &str) -> Option<&str> {
    uevent.strip_prefix("add@")?.split('\0').find_map(|field| field.strip_prefix("MODALIAS=")).map(str::trim)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_add_event_has_alias() {
        let uevent = "add@/devices/pci0000:00/virtio1\0ACTION=add\0MODALIAS=virtio:d00000001v00001AF4\0SEQNUM=9\0";
        assert_eq!(parse_added_alias(uevent), Some("virtio:d00000001v00001AF4"));
        assert_eq!(parse_added_alias(&uevent.replace("add", "remove")), None);
        assert_eq!(parse_added_alias("add@/module/igb\0ACTION=add\0"), None);
    }
}
