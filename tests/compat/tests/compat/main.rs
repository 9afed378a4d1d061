//! Today's programs on the files and interfaces of release 0.1.0.

mod interfaces;
mod node_state;
mod operator_files;
mod sandbox;
