//! The cluster directory: one TOML file that describes every node, and the keys beside it.
//!
//! [`schema`], [`network`], [`fabric`], [`image`], [`mig`], [`revoked`], [`tenant`] and [`vm`] define the file's keys.
//! `parse` deserializes them, and `check` validates the rules that span several keys.

mod check;
mod defaults;
mod document;
pub mod edit;
pub mod fabric;
mod file;
pub mod image;
mod key_directory;
mod machine;
pub mod mig;
pub mod network;
mod new_cluster;
mod parse;
mod problem;
pub mod revoked;
mod root_rotation;
pub mod schema;
mod server_identity;
pub mod tenant;
pub mod vm;
mod watcher;

pub use file::{CONFIG_VARIABLE, ClusterFile, Error, FILE_NAME, read_cluster_text};
pub use key_directory::{KeyDirectory, load_or_issue_node_identity};
pub use machine::MachineIds;
pub use new_cluster::{NewCluster, create_cluster};
/// The value types that the schema uses.
pub use outboard_types::{Cidr, Endpoint, Guid, Host, InvalidValue, LinkName, Mac, Name, Size, limits};
pub use parse::{MAX_FILE_BYTES, Strictness, extract_revoked_keys};
pub use problem::{Problem, Problems};
pub use root_rotation::RootRotation;
pub use schema::{Config, Node, NodeRole};
pub use server_identity::{format_revoked_keys, load_server_identity, read_revoked_keys};
pub use watcher::ClusterFileWatcher;
