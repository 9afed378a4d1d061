//! `image-build secure-boot-keys`

use std::path::Path;

use anyhow::Result;

use crate::secure_boot;

const DEFAULT_DIR: &str = "keys/secure-boot";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    cluster: super::options::Cluster,
    #[command(flatten)]
    cache: super::options::CacheDir,
}

pub fn run(args: &Args) -> Result<()> {
    let file = args.cluster.load()?;
    let configured_directory = file.config.image.secure_boot.as_deref();
    let dir = file.dir().join(configured_directory.unwrap_or(Path::new(DEFAULT_DIR)));
    secure_boot::generate_keys(&file, &args.cache.open()?, &dir)?;
    log::info!("wrote {}; builds need only its db.key, so keep PK.key and KEK.key elsewhere", dir.display());
    if configured_directory.is_none() {
        log::info!("to sign images, add `secure_boot = \"{DEFAULT_DIR}\"` under [image]");
    }
    Ok(())
}
