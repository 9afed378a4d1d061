//! Connects a guest to one of the host's links through a macvtap, which unlike a bridge leaves that link unchanged.

use std::fs::{self, File};
use std::os::fd::OwnedFd;

use anyhow::{Context, Result};
use nix::net::if_::if_nametoindex;
use outboard_config::{LinkName, Mac, Name};
use rtnetlink::packet_route::link::{LinkFlags, MacVtapMode};
use rtnetlink::{LinkMacVtap, LinkUnspec};

use crate::util::connect_netlink;

/// Returns a hash of the VM's name that is stable across runs.
pub fn hash_name(vm: &Name) -> u32 {
    let digest = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, vm.as_str().as_bytes());
    digest.as_ref().iter().take(4).fold(0, |hash, &byte| hash << 8 | u32::from(byte))
}

/// The hash is used because a VM's name may be too long for an interface.
fn interface_name(vm: &Name) -> String {
    format!("vm-{:08x}", hash_name(vm))
}

/// Creates the macvtap of `vm` on `link`, and returns the descriptor of its tap device for QEMU.
pub async fn attach(vm: &Name, link: &LinkName, mac: Mac) -> Result<OwnedFd> {
    let parent = if_nametoindex(link.as_str());
    let parent = parent.with_context(|| format!("the host has no link {link}; `outboard status NODE` lists them"))?;
    let (name, netlink) = (interface_name(vm), connect_netlink()?);
    let attach = async {
        let macvtap = LinkMacVtap::new(&name, parent, MacVtapMode::Bridge).address(mac.0.to_vec());
        netlink.link().add(macvtap.build()).execute().await?;
        // Otherwise the host would claim the link-local address that is derived from the guest's MAC address.
        fs::write(format!("/proc/sys/net/ipv6/conf/{name}/disable_ipv6"), "1")?;
        let index = if_nametoindex(name.as_str())?;
        let mut up = LinkUnspec::new_with_index(index).up().build();
        // The host does not know which multicast groups the guest joins, and IPv6 neighbor discovery needs them.
        up.header.flags |= LinkFlags::Allmulti;
        up.header.change_mask |= LinkFlags::Allmulti;
        netlink.link().set(up).execute().await?;
        anyhow::Ok(File::options().read(true).write(true).open(format!("/dev/tap{index}"))?.into())
    };
    attach.await.with_context(|| format!("cannot join {link}, which must be Ethernet and not part of a bond"))
}

pub async fn detach(vm: &Name) -> Result<()> {
    let name = interface_name(vm);
    let Ok(index) = if_nametoindex(name.as_str()) else { return Ok(()) };
    connect_netlink()?.link().del(index).execute().await.with_context(|| format!("cannot remove the link {name}"))
}
