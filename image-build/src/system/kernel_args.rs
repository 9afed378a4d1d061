//! The part of the kernel command line that does not depend on the root image.

use anyhow::{Result, ensure};
use outboard_config::NodeRole;

/// The kernel's log buffer also holds every service's output, so it is enlarged and has no rate limit. `panic` makes a
/// crashed kernel reboot, and so fall back from a trial boot.
const DEFAULT_ARGUMENTS: &str = "console=tty0 quiet panic=10 printk.devkmsg=on log_buf_len=2M intel_iommu=on iommu=pt \
    cpufreq.default_governor=performance";
/// Linux uses only the first serial console on its command line, so this is omitted if the operator names one.
const SERIAL_CONSOLE: &str = "console=ttyS0,115200";
/// With an IOMMU, Linux makes every PCIe bridge send peer-to-peer traffic to the root complex, which slows or hangs
/// copies between GPUs. Only the isolation of VMs needs that. The IDs 0:0 match every device.
const NO_ACS_REDIRECT: &str = "pci=disable_acs_redir=pci:0:0";
/// x86 allows 2,048 bytes, of which the netboot server needs some.
const MAX_LENGTH: usize = 1700;

/// Returns the default arguments for `role`, followed by `extra`. They also appear in an iPXE script, so characters that are
/// special there are rejected.
pub fn format_kernel_arguments(role: NodeRole, extra: &[String]) -> Result<String> {
    for argument in extra {
        ensure!(
            argument.starts_with(|first: char| first.is_ascii_alphanumeric())
                && argument.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.,:=/+@!*".contains(&byte)),
            "image.kernel_args: {argument:?} must be one argument, of letters, digits and _-.,:=/+@!*"
        );
        ensure!(
            !["outboard.", "rdinit=", "initrd="].iter().any(|prefix| argument.starts_with(prefix)),
            "image.kernel_args: {argument:?} is reserved for image-build"
        );
    }
    let has_serial_console = extra.iter().any(|argument| argument.starts_with("console=ttyS"));
    let defaults = [
        Some(DEFAULT_ARGUMENTS),
        (!has_serial_console).then_some(SERIAL_CONSOLE),
        (!role.hosts_vms()).then_some(NO_ACS_REDIRECT),
    ];
    let line = defaults.into_iter().flatten().chain(extra.iter().map(String::as_str)).collect::<Vec<_>>().join(" ");
    ensure!(line.len() <= MAX_LENGTH, "image.kernel_args: the command line is over {MAX_LENGTH} bytes");
    Ok(line)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_vm_hosts_keep_acs_redirect() {
        let is_disabled = |role| format_kernel_arguments(role, &[]).unwrap().contains("disable_acs_redir");
        assert_eq!([NodeRole::GpuServer, NodeRole::VmHost, NodeRole::Both].map(is_disabled), [true, false, false]);
    }

    #[test]
    fn serial_console_replaces_default() {
        let line = format_kernel_arguments(NodeRole::Both, &["console=ttyS1,57600".into()]).unwrap();
        assert!(line.contains("tty0") && !line.contains("ttyS0"), "{line}");
    }

    #[test]
    fn unsafe_arguments_are_rejected() {
        let check = |argument: &str| format_kernel_arguments(NodeRole::Both, &[argument.to_owned()]);
        assert!(check("vfio-pci.ids=15b3:101c").unwrap().ends_with(" vfio-pci.ids=15b3:101c"));
        for invalid in
            ["", "a b", "a\nshell", "a=${ip}", "||", "a;b", "--", "a=\"", "outboard.root=ram", &"a".repeat(2000)]
        {
            assert!(check(invalid).unwrap_err().to_string().starts_with("image.kernel_args"), "{invalid}");
        }
    }
}
