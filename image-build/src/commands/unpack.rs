//! `image-build unpack`

use std::{ffi::OsString, path::Path};

use anyhow::{Result, ensure};
use outboard_config::Node;

use crate::system::{Builder, build_system};

pub fn run(output: &super::options::Output) -> Result<()> {
    output.build_into_directory(|builder, nodes, output_directory| {
        nodes.iter().try_for_each(|node| unpack_root(builder, node, output_directory))
    })
}

fn unpack_root(builder: &Builder, node: &Node, output_directory: &Path) -> Result<()> {
    let dir = output_directory.join(node.name.as_str());
    ensure!(!dir.exists(), "{} exists already; remove it or choose another --out", dir.display());
    let image = build_system(builder, node.role)?.root_image();
    let mut extract = OsString::from("--extract=");
    extract.push(&dir);
    builder.tree.run("/usr/bin/fsck.erofs", |command| command.arg(extract).arg(image))?;
    log::info!("wrote {}", dir.display());
    Ok(())
}
