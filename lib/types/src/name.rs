//! Names of clusters, nodes, VMs, tenants and network interfaces.

use crate::define_validated_string;

pub(crate) fn is_dns_label(text: &str) -> bool {
    (1..=63).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
        && !text.starts_with('-')
        && !text.ends_with('-')
}

define_validated_string!(
    /// A lower-case DNS label, which is safe as a host name, as a file name and in a certificate.
    Name,
    "a name",
    "use up to 63 lower-case letters, digits and inner dashes, such as \"gpu-1\"",
    |text| is_dns_label(text) && !text.bytes().any(|byte| byte.is_ascii_uppercase())
);

define_validated_string!(
    /// A network interface name, within the kernel's limit of 15 bytes.
    LinkName,
    "an interface name",
    "use up to 15 letters, digits, dots, dashes and underscores, such as \"eth0\"",
    |text| (1..=15).contains(&text.len())
        && text.starts_with(|first: char| first.is_ascii_alphanumeric())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
);
