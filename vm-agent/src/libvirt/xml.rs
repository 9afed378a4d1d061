//! Adds devices to a libvirt domain's XML definition.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use quick_xml::events::Event;
use quick_xml::{Reader, Writer};

/// Returns `domain_xml` with `disks` and the VF at `vf_pci_address` appended to its devices. The disks are read-only,
/// and get the last free virtio names so that they follow the domain's own.
pub fn add_devices(domain_xml: &str, disks: &[PathBuf], vf_pci_address: Option<&str>) -> Result<String> {
    let (insertion_offset, used_targets) = scan_devices(domain_xml)?;
    let mut targets = ('a'..='z').rev().map(|letter| format!("vd{letter}")).filter(|name| !used_targets.contains(name));
    let mut writer = Writer::new_with_indent(Vec::new(), ' ', 2);
    for path in disks {
        write_disk(&mut writer, path, &targets.next().context("the domain has too many virtio disks; remove two")?)?;
    }
    if let Some(address) = vf_pci_address {
        let parts: Vec<_> = address.split([':', '.']).map(|part| format!("0x{part}")).collect();
        let [domain, bus, slot, function] = &parts[..] else { bail!("{address} is not a PCI address") };
        write_vf(&mut writer, [("domain", domain), ("bus", bus), ("slot", slot), ("function", function)])?;
    }
    let (before, after) = domain_xml.split_at(insertion_offset);
    Ok([before, str::from_utf8(&writer.into_inner())?, "\n", after].concat())
}

/// Returns the offset of the end tag of `/domain/devices`, and the `dev` attribute of every `<target>` before it.
fn scan_devices(domain_xml: &str) -> Result<(usize, BTreeSet<String>)> {
    let (mut reader, mut used_targets, mut depth) = (Reader::from_str(domain_xml), BTreeSet::new(), 0);
    loop {
        let offset = usize::try_from(reader.buffer_position())?;
        let event = reader.read_event().context("cannot parse the domain's XML")?;
        if let Event::Start(element) | Event::Empty(element) = &event
            && element.name().as_ref() == "target"
        {
            used_targets.extend(element.try_get_attribute("dev")?.map(|attribute| attribute.value.into_owned()));
        }
        match event {
            Event::Start(_) => depth += 1,
            Event::End(element) if depth == 2 && element.name().as_ref() == "devices" => {
                return Ok((offset, used_targets));
            }
            Event::End(_) => depth -= 1,
            Event::Eof => bail!("the domain's XML has no <devices>"),
            _ => {}
        }
    }
}

fn write_disk(writer: &mut Writer<Vec<u8>>, path: &Path, target: &str) -> io::Result<()> {
    let disk = writer.create_element("disk").with_attributes([("type", "file"), ("device", "disk")]);
    disk.write_inner_content(|writer| {
        writer.create_element("driver").with_attributes([("name", "qemu"), ("type", "raw")]).write_empty()?;
        writer.create_element("source").with_attribute(("file", &*path.to_string_lossy())).write_empty()?;
        writer.create_element("target").with_attributes([("dev", target), ("bus", "virtio")]).write_empty()?;
        writer.create_element("readonly").write_empty().map(drop)
    })
    .map(drop)
}

fn write_vf(writer: &mut Writer<Vec<u8>>, address: [(&str, &str); 4]) -> io::Result<()> {
    // The device is unmanaged because the VF pool has bound it to VFIO and keeps it bound.
    let attributes = [("mode", "subsystem"), ("type", "pci"), ("managed", "no")];
    let device = writer.create_element("hostdev").with_attributes(attributes);
    device
        .write_inner_content(|writer| {
            writer.create_element("driver").with_attribute(("name", "vfio")).write_empty()?;
            let source = writer.create_element("source");
            source
                .write_inner_content(|writer| {
                    writer.create_element("address").with_attributes(address).write_empty().map(drop)
                })
                .map(drop)
        })
        .map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Removes differences in quoting and indentation.
    fn normalize(xml: &str) -> String {
        xml.replace('"', "'").lines().map(str::trim).collect()
    }

    /// The packaging checks validate the expected file with the real libvirt.
    #[test]
    fn disks_get_unused_target_names() {
        let disks = ["/run/kit.img".into(), "/run/seed.img".into()];
        let actual = add_devices(include_str!("stored.xml"), &disks, Some("0000:3b:00.2")).unwrap();
        assert_eq!(normalize(&actual), normalize(include_str!("with-devices.xml")));
    }

    #[test]
    fn devices_element_in_metadata_is_ignored() {
        let domain = "<domain><devices></devices><metadata><devices></devices></metadata></domain>";
        let actual = add_devices(domain, &["/a&b".into()], None).unwrap();
        assert!(actual.starts_with("<domain><devices><disk") && actual.contains("/a&amp;b"), "{actual}");
    }
}
