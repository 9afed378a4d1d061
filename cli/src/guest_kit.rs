//! `outboard guest-kit`

use std::env;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use outboard_appliance::paths::find_client_library_directory;
use outboard_config::fabric::VfId;
use outboard_config::{Guid, Mac, Name, Node};
use outboard_identity::append_revoked_keys;
use outboard_kit::{GuestVf, Kit, KitSources, Seed, VENDOR_DATA, list_server_endpoints, read_user_data};

use crate::cluster::load_cluster_file;
use crate::guest_identity::load_or_issue_guest_identity;

const OUTPUT_FILES: [&str; 3] = ["kit.img", "seed.img", "vendor-data"];
const MAX_KEYS_BYTES: u64 = 1 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// The guest's host name, and its name as a tenant
    name: Name,
    /// The directory in which to write kit.img, seed.img and vendor-data, replacing earlier ones
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// The cluster file, with its keys beside it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The MAC address of the guest's interface on an Ethernet fabric
    #[arg(long, value_name = "MAC", conflicts_with = "guid")]
    mac: Option<Mac>,
    /// The port GUID of the guest's InfiniBand virtual function
    #[arg(long)]
    guid: Option<Guid>,
    /// Give the guest the devices of this lease holder instead of the unleased GPUs
    #[arg(long, value_name = "HOLDER")]
    lease: Option<Name>,
    /// Your own cloud-init user data
    #[arg(long, value_name = "FILE")]
    user_data: Option<PathBuf>,
    /// A file of public SSH keys for the image's default user
    #[arg(long, value_name = "FILE")]
    ssh_keys: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let file = load_cluster_file(args.config.as_deref())?;
    let (config, cluster) = (&file.config, &file.config.cluster.name);
    let user_data = args.user_data.as_deref().map(read_user_data).transpose()?.unwrap_or_default();
    let ssh_keys = args.ssh_keys.as_deref().map(read_public_keys).transpose()?.unwrap_or_default();
    let seed =
        Seed { cluster, name: &args.name, ssh_keys: &ssh_keys, user_data: &user_data, network: None, has_kit: true };

    let id = args.mac.map(VfId::Mac).or(args.guid.map(VfId::Guid));
    let nodes: Vec<&Node> = config.gpu_servers().collect();
    let kit = Kit {
        cluster,
        identity: &append_revoked_keys(
            &load_or_issue_guest_identity(&file, &args.name)?.to_pem(),
            config.revoked_server_keys(),
        ),
        lease: args.lease.as_ref(),
        servers: list_server_endpoints(config, &nodes, id.map(VfId::medium)),
        vf: id.map(|id| GuestVf { id, mtu: None, soft_roce: config.fabric.soft_roce && args.mac.is_some() }),
        shared_memory: false,
    };
    let kit = kit.build_volume(&KitSources::new(env::current_exe()?, find_client_library_directory()?))?;

    // The files are replaced by rename instead of overwritten, because a running guest may have them open.
    let write_error = || format!("cannot write in {}", args.out.display());
    let temp_directory =
        fs::create_dir_all(&args.out).and_then(|()| tempfile::tempdir_in(&args.out)).with_context(write_error)?;
    let [kit_path, seed_path, vendor_path] = OUTPUT_FILES.map(|name| temp_directory.path().join(name));
    kit.save(&kit_path)?;
    seed.build_volume().save(&seed_path)?;
    fs::write(vendor_path, VENDOR_DATA).with_context(write_error)?;
    OUTPUT_FILES
        .iter()
        .try_for_each(|name| fs::rename(temp_directory.path().join(name), args.out.join(name)))
        .with_context(write_error)?;
    println!(
        "Wrote {} in {}. Attach both images to the guest as read-only disks.",
        OUTPUT_FILES.join(", "),
        args.out.display()
    );
    Ok(ExitCode::SUCCESS)
}

fn read_public_keys(path: &Path) -> Result<Vec<String>> {
    let text = File::open(path).and_then(|file| io::read_to_string(file.take(MAX_KEYS_BYTES + 1)));
    let text = text.with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(text.len() as u64 <= MAX_KEYS_BYTES, "{} is too large for public keys; pass a .pub file", path.display());
    ensure!(!text.contains("PRIVATE KEY"), "{} holds a private key; pass its .pub file", path.display());
    let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
    Ok(lines.filter(|line| !line.is_empty() && !line.starts_with('#')).map(str::to_owned).collect())
}
