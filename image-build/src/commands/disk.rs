//! `image-build disk`

use std::{collections::BTreeMap, path::Path};

use anyhow::{Context, Result};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use outboard_common::fs::{AtomicFile, MODE_PRIVATE};
use outboard_config::{Endpoint, InvalidValue, Node, NodeRole, load_or_issue_node_identity};

use super::revocation::check_not_revoked;
use crate::{
    disk::{self, KeySource},
    netboot::http::DEFAULT_PORT,
    system::{Builder, build_system},
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    output: super::options::Output,
    /// The logical sector size of the nodes' disks
    #[arg(long, value_name = "BYTES", default_value = "512")]
    #[arg(value_parser = PossibleValuesParser::new(["512", "4096"]).try_map(|size| size.parse::<u64>()))]
    sector_size: u64,
    /// Write one image for each role, with no key. Its machines enroll at `image-build serve` on this host
    #[arg(long, value_name = "HOST[:PORT]", value_parser = parse_server)]
    generic: Option<Endpoint>,
}

fn parse_server(text: &str) -> Result<Endpoint, InvalidValue> {
    text.parse().or_else(|_| text.parse().map(|host| Endpoint { host, port: DEFAULT_PORT }))
}

pub fn run(args: &Args) -> Result<()> {
    args.output.build_into_directory(|builder, nodes, output_directory| {
        let write = |name: &str, role, key_source: KeySource| {
            write_disk_image(builder, role, key_source, args.sector_size, &output_directory.join(format!("{name}.img")))
        };
        let Some(server) = &args.generic else {
            return nodes.iter().try_for_each(|node| {
                write(node.name.as_str(), node.role, KeySource::Embedded(&node.name, &load_key_file(builder, node)?))
            });
        };
        let roles: BTreeMap<_, _> = nodes.iter().map(|node| (node.role.as_str(), node.role)).collect();
        let url = format!("http://{server}");
        roles.into_iter().try_for_each(|(name, role)| write(name, role, KeySource::Enrollment(&url)))
    })
}

/// A node keeps its key from one build to the next, so that builds are reproducible.
fn load_key_file(builder: &Builder, node: &Node) -> Result<String> {
    let identity = load_or_issue_node_identity(&builder.file.keys(), &node.name)
        .with_context(|| format!("cannot get a key for {}", node.name))?;
    let remedy = "delete that file, and the next build issues a new key";
    check_not_revoked(builder.file, &builder.file.keys().node_path(&node.name), remedy)?;
    Ok(identity.to_pem())
}

fn write_disk_image(
    builder: &Builder,
    role: NodeRole,
    key_source: KeySource,
    sector_size: u64,
    path: &Path,
) -> Result<()> {
    let system = build_system(builder, role)?;
    // The image may contain a private key.
    let image = AtomicFile::create(path, MODE_PRIVATE)?;
    disk::write_image(builder, &system, key_source, sector_size, image.temp_path())
        .with_context(|| format!("cannot write {}", path.display()))?;
    image.commit()?;
    system.write_components(&path.with_extension("components.txt"))?;
    log::info!("wrote {}", path.display());
    Ok(())
}
