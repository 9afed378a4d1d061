//! DHCP and TFTP, served by a dnsmasq process that answers only the cluster's nodes.

use std::{
    fs,
    net::{IpAddr, Ipv4Addr},
    path::{Path, PathBuf},
    process::Stdio,
    str::FromStr,
};

use anyhow::{Context, Result, bail, ensure};
use ipnet::Ipv4Net;
use outboard_config::Config;
use tokio::process::{Child, Command};

use super::files::{BIOS_LOADER, UEFI_LOADER};

/// DHCP client architecture numbers, and the boot loader for each. x86-64 UEFI has two numbers.
const ARCHITECTURES: [(u8, &str); 3] = [(0, BIOS_LOADER), (7, UEFI_LOADER), (9, UEFI_LOADER)];

/// An inclusive range of addresses to assign.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AddressRange(Ipv4Addr, Ipv4Addr);

impl FromStr for AddressRange {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (first, last) = text.split_once('-').context("write two addresses, as in 192.0.2.100-192.0.2.199")?;
        let pool = Self(first.parse()?, last.parse()?);
        ensure!(pool.0 <= pool.1, "the first address comes after the last");
        Ok(pool)
    }
}

pub struct Network {
    pub interface: String,
    /// This machine's address, with its prefix.
    pub subnet: Ipv4Net,
    /// With `None`, another DHCP server assigns addresses, and this one is a proxy that offers only boot files.
    pool: Option<AddressRange>,
    gateway: Option<Ipv4Addr>,
}

impl Network {
    pub fn from_interface(interface: &str, pool: Option<AddressRange>, gateway: Option<Ipv4Addr>) -> Result<Self> {
        let subnet = nix::ifaddrs::getifaddrs()?.filter(|entry| entry.interface_name == interface).find_map(|entry| {
            Ipv4Net::with_netmask(entry.address?.as_sockaddr_in()?.ip(), entry.netmask?.as_sockaddr_in()?.ip()).ok()
        });
        let subnet = subnet.with_context(|| format!("no interface named {interface} has an IPv4 address"))?;
        for address in pool.iter().flat_map(|pool| [pool.0, pool.1]).chain(gateway) {
            ensure!(subnet.contains(&address), "{address} is outside {interface}'s network, {}", subnet.trunc());
        }
        Ok(Self { interface: interface.to_owned(), subnet, pool, gateway })
    }

    /// Returns dnsmasq's config file. It contains only validated names and addresses, so the cluster file cannot inject
    /// a directive.
    pub fn format_dnsmasq_config(&self, config: &Config, url: &str) -> String {
        let mut lines = vec![
            format!("interface={}", self.interface),
            "except-interface=lo\nbind-interfaces\nport=0\nleasefile-ro\nenable-tftp\nquiet-dhcp".into(),
            "dhcp-ignore=tag:!known\ndhcp-userclass=set:ipxe,iPXE".into(),
        ];
        let mask = self.subnet.netmask();
        if let Some(AddressRange(first, last)) = self.pool {
            lines.push(format!("dhcp-authoritative\ndhcp-range={first},{last},{mask},12h"));
            // An empty option stops dnsmasq from naming this machine as the router.
            lines.push(format!(
                "dhcp-option=option:router{}",
                self.gateway.map(|ip| format!(",{ip}")).unwrap_or_default()
            ));
        } else {
            lines.push(format!("dhcp-range={},proxy,{mask}", self.subnet.network()));
        }
        for (number, loader) in ARCHITECTURES {
            lines.push(match self.pool {
                Some(_) => format!(
                    "dhcp-match=set:arch{number},option:client-arch,{number}\ndhcp-boot=tag:!ipxe,tag:arch{number},{loader}"
                ),
                None => format!("pxe-service=tag:!ipxe,{number},Outboard,{loader}"),
            });
        }
        for (index, node) in config.nodes.iter().enumerate() {
            let Some(mac) = node.mac else { continue };
            let script = format!("{url}/node/{}/boot.ipxe", node.name);
            let static_address = match node.host().ip() {
                Some(IpAddr::V4(ip)) if self.pool.is_some() && self.subnet.contains(&ip) => format!(",{ip}"),
                _ => String::new(),
            };
            // The firmware, iPXE and Linux send different client IDs, and must all get the same lease.
            lines.push(format!("dhcp-host={mac},id:*,set:node{index}{static_address}"));
            match self.pool {
                Some(_) => lines.push(format!("dhcp-boot=tag:ipxe,tag:node{index},{script}")),
                None => lines.extend(
                    ARCHITECTURES
                        .map(|(number, _)| format!("pxe-service=tag:ipxe,tag:node{index},{number},Outboard,{script}")),
                ),
            }
        }
        lines.join("\n") + "\n"
    }
}

pub struct Dnsmasq {
    /// Contains the directory `tftp` and the config file.
    dir: PathBuf,
    running: Option<(Child, String)>,
}

impl Dnsmasq {
    pub fn new(dir: &Path) -> Self {
        Self { dir: dir.to_owned(), running: None }
    }

    /// Starts dnsmasq, or restarts it if `config` has changed. Fails if dnsmasq has exited.
    pub async fn ensure_running(&mut self, config: String) -> Result<()> {
        if let Some((child, current)) = &mut self.running {
            if let Some(status) = child.try_wait()? {
                bail!(
                    "dnsmasq exited ({status}); run as root, and check that the interface's DHCP and TFTP ports are free"
                );
            }
            if *current == config {
                return Ok(());
            }
        }
        self.stop().await?;
        let path = self.dir.join("dnsmasq.conf");
        fs::write(&path, &config)?;
        let child = Command::new("dnsmasq")
            .args(["--keep-in-foreground", "--log-facility=-", "--pid-file="])
            .arg(format!("--conf-file={}", path.display()))
            .arg(format!("--tftp-root={}", self.dir.join("tftp").display()))
            .stdin(Stdio::null())
            .kill_on_drop(true)
            .spawn()
            .context("cannot run dnsmasq; install the package dnsmasq-base")?;
        self.running = Some((child, config));
        Ok(())
    }

    pub async fn stop(&mut self) -> Result<()> {
        if let Some((mut child, _)) = self.running.take() {
            child.kill().await?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn range_must_be_ordered() {
        let mut rng = fastrand::Rng::with_seed(7);
        for _ in 0..500 {
            let (first, last) = (Ipv4Addr::from(rng.u32(..)), Ipv4Addr::from(rng.u32(..)));
            assert_eq!(format!("{first}-{last}").parse().ok(), (first <= last).then_some(AddressRange(first, last)));
            assert!(format!("{first}").parse::<AddressRange>().is_err());
        }
    }

    #[test]
    fn range_must_be_in_subnet() {
        let error = |interface, pool: &str| {
            Network::from_interface(interface, pool.parse().ok(), None).err().unwrap().to_string()
        };
        assert!(error("lo", "192.0.2.1-192.0.2.9").contains("192.0.2.1 is outside lo's network"));
        assert!(error("absent0", "").contains("absent0"));
    }
}
