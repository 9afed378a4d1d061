//! Fragments of the lab's cluster files. Their relative paths start at `build/lab/NAME`.

/// The lab's own address on the bridge. 192.0.2.0/24 is reserved for documentation and is not routed.
pub const HOST_ADDRESS: &str = "192.0.2.1";
pub const NODE_ADDRESS: &str = "192.0.2.10";
pub const NODE_MAC: &str = "02:ab:cd:00:00:01";
/// It contains `: ` and `#`, which must reach the guest unchanged through YAML.
pub const SSH_KEY: &str = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA lab: #1";

/// Adds the simulated GPU to the images.
pub const SIMULATED_GPU: &str = r#"
[image.files]
"/usr/lib/x86_64-linux-gnu/libcuda.so.1" = "../../sim/libcuda.so.1"
"/usr/lib/x86_64-linux-gnu/libnvidia-ml.so.1" = "../../sim/libnvidia-ml.so.1"
"#;

/// Adds a shell on the third serial port to the images.
pub const SHELL: &str = r#"
[[service]]
name = "lab-shell"
command = ["/opt/lab/busybox", "sh", "/opt/lab/shell.sh"]
files = { "/opt/lab/busybox" = "../busybox", "/opt/lab/shell.sh" = "../../../tests/lab/shell.sh" }
"#;

/// Returns a cluster file whose only node, `n1`, gets its address by DHCP.
pub fn format_dhcp_cluster(role: &str) -> String {
    format!(
        "[cluster]\nname = \"lab\"\nntp = []\nrollback_seconds = 120\n\n\
         [[node]]\nname = \"n1\"\nrole = \"{role}\"\nmac = \"{NODE_MAC}\"\naddress = \"{NODE_ADDRESS}\"\n\n"
    )
}

/// Returns a cluster file whose only node, `n1`, has a static address.
pub fn format_cluster(role: &str) -> String {
    let link = format!("[[node.link]]\nname = \"lan\"\nmac = \"{NODE_MAC}\"\naddresses = [\"{NODE_ADDRESS}/24\"]\n");
    format_dhcp_cluster(role) + &link
}

/// Returns a `[[vm]]` table for the Debian guest `trainer`, which runs the demo's CUDA program at each boot.
pub fn format_debian_vm(host: &str) -> String {
    format!(
        "\n[[vm]]\nname = \"trainer\"\nhost = \"{host}\"\nimage = \"debian.qcow2\"\ncpus = 1\nmemory = \"512MiB\"\n\
         gpus = [{{ memory = \"1GiB\" }}]\nssh_keys = [\"{SSH_KEY}\"]\nuser_data = \"../../../tests/lab/guests/user-data\"\n"
    )
}

/// Returns a `[[vm]]` table on `n1` whose guest is `guests/counter.s`.
pub fn format_counter_vm(name: &str, extra_keys: &str) -> String {
    format!("\n[[vm]]\nname = '{name}'\nhost = 'n1'\nimage = 'counter.img'\ncpus = 1\nmemory = '64MiB'\n{extra_keys}\n")
}
