//! `image-build upgrade`

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
    time::UNIX_EPOCH,
};

use anyhow::{Context, Result, ensure};
use outboard_common::fs::{AtomicFile, MODE_PRIVATE};
use outboard_config::NodeRole;
use outboard_identity::{Identity, Role};
use outboard_upgrade::{EXTENSION, Header, Manifest, Part};

use super::revocation::check_not_revoked;
use crate::{
    disk::uki,
    system::{Builder, build_system},
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    output: super::options::Output,
    /// The admin identity that signs the images [default: keys/admin.pem beside the cluster file]
    #[arg(long, value_name = "FILE")]
    identity: Option<PathBuf>,
}

pub fn run(args: &Args) -> Result<()> {
    let file = args.output.build.cluster.load()?;
    let identity_path = args.identity.clone().unwrap_or_else(|| file.keys().admin_path());
    let signer = Identity::load(&identity_path)?;
    check_not_revoked(&file, &identity_path, "pass another admin's identity with --identity")?;
    ensure!(signer.peer().role == Role::Admin, "{} may not sign an upgrade; use an admin's identity", signer.peer());
    let built = UNIX_EPOCH.elapsed()?.as_secs();
    args.output.build_into_directory(|builder, nodes, output_directory| {
        let roles: BTreeMap<_, _> = nodes.iter().map(|node| (node.role.as_str(), node.role)).collect();
        roles.into_iter().try_for_each(|(name, role)| {
            let path = output_directory.join(name).with_extension(EXTENSION);
            write_upgrade_file(builder, role, &signer, built, &path)
                .with_context(|| format!("cannot write {}", path.display()))
        })
    })
}

fn write_upgrade_file(builder: &Builder, role: NodeRole, signer: &Identity, built: u64, path: &Path) -> Result<()> {
    let system = build_system(builder, role)?;
    let (image, kernel) = uki::build_uki(builder, &system)?;
    let manifest = Manifest {
        image: image.to_string(),
        version: env!("CARGO_PKG_VERSION").to_owned(),
        built,
        role: role.as_str().to_owned(),
        secure_boot: builder.signer.as_ref().map(|signer| hex::encode(&signer.certificate)),
        root: Part::from_reader(File::open(system.root_image())?)?,
        kernel: Part::from_reader(&kernel[..])?,
    };
    let mut header = Header { manifest: manifest.encode(), signature: String::new() };
    // This applies the size limits that the nodes enforce.
    Manifest::decode(&header.manifest)?;
    header.signature = signer.sign(&header.signed_bytes())?;

    let mut file = AtomicFile::create(path, MODE_PRIVATE)?;
    io::copy(&mut header.encode().as_bytes().chain(File::open(system.root_image())?).chain(&kernel[..]), &mut file)?;
    file.commit()?;
    system.write_components(&path.with_extension("components.txt"))?;
    log::info!("wrote {}, with the image {:.8}", path.display(), manifest.image);
    Ok(())
}
