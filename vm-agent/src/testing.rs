//! Helpers that the unit tests share.

use anyhow::Result;
use outboard_config::Config;
use outboard_config::vm::Vm;

/// Parses the entry of a VM `v` on the host `h`, with the image `a` unless `extra_keys` sets another.
pub fn parse_vm(extra_keys: &str) -> Vm {
    let header = "cluster.name = 'lab'\nnode = [{ name = 'h', role = 'both' }]\n[[vm]]\nname = 'v'\nhost = 'h'";
    let image = if extra_keys.contains("image =") { "" } else { "image = 'a'" };
    Config::parse(&format!("{header}\n{image}\n{extra_keys}")).unwrap().vms.remove(0)
}

#[track_caller]
pub fn assert_error<T>(result: Result<T>, expected: &str) {
    let message = format!("{:#}", result.err().expect("the operation should fail"));
    assert!(message.contains(expected), "{message}");
}
