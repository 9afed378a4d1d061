//! `outboard key ROLE NAME`

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use outboard_config::Name;
use outboard_identity::{Peer, Role};

use super::expiry::ValidityArgs;
use crate::cluster::load_cluster_file;

#[derive(clap::Args)]
#[group(id = "issue")]
pub struct Args {
    /// admin, reader, tenant or node
    #[arg(required = true)]
    role: Option<Role>,
    /// The holder's name. A node must be in the cluster file. A tenant with the name of a VM is that VM
    #[arg(required = true)]
    name: Option<Name>,
    /// The cluster file, with keys/authority.pem beside it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The file to write [default: keys/nodes/NAME.pem for a node, or else keys/ROLE-NAME.pem]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    #[command(flatten)]
    validity: ValidityArgs,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let (role, name) = args.role.zip(args.name).expect("clap requires both");
    let file = load_cluster_file(args.config.as_deref())?;
    let keys = file.keys();
    let default_path = if role == Role::Node {
        keys.node_path(&file.require_node(name.as_str())?.name)
    } else {
        keys.dir().join(format!("{role}-{name}.pem"))
    };
    let path = args.out.unwrap_or(default_path);
    let is_vm = role == Role::Tenant && file.config.find_vm(name.as_str()).is_some();
    let holder = if is_vm { Peer::for_vm(name) } else { Peer::new(name, role) };
    keys.issue_identity(&holder, args.validity.compute_expiry(role)?, &path)?;
    println!("Wrote {}.", path.display());
    if is_vm {
        println!("It is the identity of the VM {}, and is valid only while the cluster has that VM.", holder.name);
    }
    Ok(ExitCode::SUCCESS)
}
