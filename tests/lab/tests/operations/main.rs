//! Operating a cluster over its lifetime: installing and retiring nodes, and keeping a VM's disk through every change.

mod installation;
mod nodes;
mod vm_disk;
