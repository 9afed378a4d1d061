//! Parsing valid and invalid cluster files.

use outboard_config::{Config, MAX_FILE_BYTES, Problem};

const HEADER: &str = "[cluster]\nname = \"lab\"\n[[node]]\nname = \"gpu1\"\nrole = \"gpu-server\"\n";

fn list_problems(text: &str) -> Vec<Problem> {
    Config::parse(text).unwrap_err().0
}

#[test]
fn each_error_is_reported_once() {
    let text = r#"[cluster]
name = "lab"
dns = ["10.0.0.1", "ten", "10.0.0.2", 7]
[[node]]
nmae = "gpu1"
role = "gpu-server"
[[node]]
name = "gpu2"
role = "gpu_server"
[[node]]
name = "gpu3"
role = "both"
mac = "02:00:00:00:00"
gpu_port = 70000
[[node]]
name = "gpu3"
role = "vm-host"
[[node]]
name = "gpu5"
"#;
    let expected = [
        (3, "cluster.dns", "found signed int `7`"),
        (3, "cluster.dns", "not an IP address"),
        (5, "node.nmae", "did you mean `name`?"),
        (9, "node.role", "did you mean `gpu-server`?"),
        (13, "node.mac", "six pairs"),
        (14, "node.gpu_port", "up to 65535"),
        (16, "node.name", "gpu3 appears twice"),
        (18, "node.role", "add `role`"),
    ];
    let problems = list_problems(text);
    assert_eq!(problems.len(), expected.len(), "{problems:#?}");
    for (problem, (line, key, message)) in problems.iter().zip(expected) {
        assert!(problem.line == line && problem.key == key && problem.message.contains(message), "{problem}");
    }
}

#[test]
fn pass_count_is_limited() {
    let keys: String = (0..200).map(|index| format!("key{index} = 1\n")).collect();
    assert_eq!(list_problems(&format!("{HEADER}{keys}")).len(), 100);
    assert_eq!(list_problems(&format!("{HEADER}{keys}#{}", "-".repeat(MAX_FILE_BYTES - 4096))).len(), 11);
}

#[test]
fn invalid_values_are_rejected() {
    let link = "[[node.link]]\nname = 'lan'\n";
    let other = "[[node]]\nname = 'gpu2'\nrole = 'both'\n";
    for (suffix, key, message) in [
        (format!("mac = '02:00:00:00:00:0A'\n{other}mac = '02-00-00-00-00-0a'"), "node.mac", "belongs to node gpu1"),
        (format!("address = '10.0.0.1'\n{other}address = '10.0.0.1'"), "node.address", "belongs to node gpu1"),
        (
            format!("{link}addresses = ['10.0.0.2/24']\n{other}{link}addresses = ['10.0.0.2/8']"),
            "node.link.addresses",
            "belongs to node gpu1",
        ),
        ("[node]".into(), "", "takes double brackets"),
        ("metrics_port = 7470".into(), "node.metrics_port", "choose another"),
        ("mig = [{ instances = ['10gb'] }]".into(), "node.mig.instances", "not a MIG profile"),
        ("mig = [{ instances = ['4g.40gb', '4g.40gb'] }]".into(), "node.mig.instances", "8 compute slices"),
        ("mig = [{ instances = [] }, { gpus = [1], instances = [] }]".into(), "node.mig", "add `gpus`"),
        ("mig = [{ gpus = [1, 1], instances = [] }]".into(), "node.mig.gpus", "appears twice"),
        ("mac = '01:00:5e:00:00:01'".into(), "node.mac", "multicast"),
        ("address = '10.0.0.256'".into(), "node.address", "not an IP address or host name"),
        ("address = '0x7f.1'".into(), "node.address", "not an IP address or host name"),
        ("[[node]]\nname = '1'\nrole = 'both'".into(), "node.name", "add `address`"),
        ("[[node]]\nname = '0x1f'\nrole = 'both'".into(), "node.name", "add `address`"),
        ("address = '0.0.0.0'".into(), "node.address", "not a unicast address"),
        ("[image]\nnvidia = 'latest'".into(), "image.nvidia", ".run file"),
        ("[image]\nkernel_args = ['a init=/x']".into(), "image.kernel_args", "no spaces"),
        ("[image]\npackages = ['--force']".into(), "image.packages", "one package name"),
        ("[image]\nfiles = { '/a/../../b' = 'b' }".into(), "image.files", "absolute path"),
        ("[[service]]\nname = 'noded'\ncommand = ['/a']".into(), "service.name", "another name"),
        ("[[service]]\nname = 'sm'\ncommand = ['opensm']".into(), "service.command", "absolute path"),
        ("[[service]]\nname = 'sm'\ncommand = ['/a']\nnodes = ['gpu']".into(), "service.nodes", "`gpu1`?"),
        ("gpu_port = 0".into(), "node.gpu_port", "port 0"),
        ("gpu_port = 7471".into(), "node", "make them differ"),
        (format!("gpu_port = 1{}", "0".repeat(50)), "node.gpu_port", "too large"),
        ("serial = 1234".into(), "node.serial", "text in quotes"),
        (format!("{link}{link}"), "node.link.name", "appears twice"),
        (format!("{link}mtu = 100"), "node.link.mtu", "1280 to 65520"),
        (format!("{link}addresses = ['10.0.0.2']"), "node.link.addresses", "prefix length"),
        (format!("{link}addresses = ['10.0.0.0/24']"), "node.link.addresses", "pick a host address"),
        (format!("{link}addresses = '10.0.0.2/24'"), "node.link.addresses", "square brackets"),
        (format!("{link}addresses = ['10.0.0.2/24']\ngateway = '10.0.1.1'"), "node.link.gateway", "no network"),
        (format!("{link}routes = [{{ to = '10.1.2.3/16' }}]"), "node.link.routes.to", "\"10.1.0.0/16\""),
        (format!("{link}routes = [{{ to = '::/0', via = '10.0.0.1' }}]"), "node.link.routes.via", "one family"),
        (format!("{link}vlan = {{ parent = 'eth0', id = 4095 }}"), "node.link.vlan.id", "1 to 4094"),
        (format!("{link}vlan = {{ parent = 'lan', id = 5 }}"), "node.link.vlan.parent", "cannot carry"),
        (format!("{link}vlan = {{ parent = 'eth0', id = 5 }}\nmtu = 9000"), "node.link.mtu", "raise the mtu"),
        (format!("{link}bond = []"), "node.link.bond", "no ports"),
        (format!("{link}bond = ['lan']"), "node.link.bond", "not an Ethernet port"),
        (format!("{link}dhcp = true\n[[node.link]]\nname = 'b'\nbond = ['lan']"), "node.link", "move its"),
    ] {
        let problems = list_problems(&format!("{HEADER}{suffix}"));
        assert!(
            problems.len() == 1 && problems[0].key == key && problems[0].message.contains(message),
            "{suffix}: {problems:#?}"
        );
    }
}

#[test]
fn invalid_vms_are_rejected() {
    let header = format!("{HEADER}[[node]]\nname = 'host1'\nrole = 'vm-host'\n");
    let vm = |keys: &str| {
        let defaults = ["name = 'v'", "host = 'host1'", "image = 'a.qcow2'"];
        let kept: Vec<_> = defaults.into_iter().filter(|line| !keys.starts_with(&line[..6])).collect();
        format!("[[vm]]\n{}\n{keys}\n", kept.join("\n"))
    };
    for (suffix, key, message) in [
        (vm("") + &vm(""), "vm.name", "appears twice"),
        (vm("host = 'host'"), "vm.host", "`host1`?"),
        (vm("host = 'gpu1'"), "vm.host", "hosts no VMs"),
        (vm("image = '../keys/admin.pem'"), "vm.image", "with no directory"),
        (vm("image = 'a,file=b'"), "vm.image", "letters, digits"),
        (vm("image = 'https://example.org/a'"), "vm.image", "outboard image push"),
        (vm("image = 'http://example.org/a'"), "vm.image", "add `checksum`"),
        (vm("checksum = 'md5:00'"), "vm.checksum", "sha256:"),
        (vm("cpus = 0"), "vm.cpus", "1 to 255"),
        (vm("memory = '32GB'"), "vm.memory", "32GiB"),
        (vm("memory = 32"), "vm.memory", "in quotes"),
        (vm("memory = '1MiB'"), "vm.memory", "64MiB to 8TiB"),
        (vm("disk = '4096TiB'"), "vm.disk", "not a size"),
        (vm("memory = '65MiB'\nhuge_pages = true"), "vm.memory", "even number"),
        (vm("gpus = [{ memory = '0GiB' }]"), "vm.gpus.memory", "above 0"),
        (vm("gpus = [{ memroy = '1GiB' }]"), "vm.gpus.memroy", "`memory`?"),
        (vm("ssh_keys = ['~/.ssh/id.pub']"), "vm.ssh_keys", "line of a .pub file"),
        (vm("ssh_port = 7471"), "vm.ssh_port", "uses this port"),
        (
            "[[node]]\nname = 'b'\nrole = 'both'\nmetrics_port = 9\n".to_owned() + &vm("host = 'b'\nssh_port = 9"),
            "vm.ssh_port",
            "uses this port",
        ),
        (vm("ssh_port = 22") + &vm("name = 'w'\nssh_port = 22"), "vm.ssh_port", "appears twice"),
        (vm("ssh_port = 22\nlink = 'lan'"), "vm.ssh_port", "its own address"),
        (vm("address = '10.0.0.2/24'"), "vm.address", "add `link`"),
        (vm("link = 'lan'\naddress = '10.0.0.2/24'\ngateway = '10.0.1.1'"), "vm.gateway", "same network"),
        (
            "address = '10.0.0.2'\n".to_owned() + &vm("link = 'lan'\naddress = '10.0.0.2/24'"),
            "vm.address",
            "belongs to node host1",
        ),
        (
            "link = [{ name = 'lan', addresses = ['10.0.0.1/24', '10.0.0.2/24'] }]\n".to_owned()
                + &vm("link = 'lan'\naddress = '10.0.0.2/24'"),
            "vm.address",
            "belongs to node host1",
        ),
        (vm("link = 'lan'\naddress = '10.0.0.255/24'"), "vm.address", "pick a host address"),
        (vm("link = 'lan'\naddress = '10.0.0.2/24'\ngateway = '10.0.0.2'"), "vm.address", "the VM's gateway"),
        ("data_disk = ' '".into(), "node.data_disk", "serial number"),
    ] {
        let problems = list_problems(&format!("{header}{suffix}"));
        assert!(
            problems.len() == 1 && problems[0].key == key && problems[0].message.contains(message),
            "{suffix}: {problems:#?}"
        );
    }
}

#[test]
fn incomplete_file_is_rejected() {
    assert!(list_problems("")[0].message.contains("add `cluster`"));
    assert!(list_problems("[cluster]\nname = 'a'")[0].message.contains("no nodes"));
}

#[test]
fn oversized_file_is_rejected() {
    assert!(list_problems(&"#".repeat(MAX_FILE_BYTES + 1))[0].message.contains("larger than"));
}

#[test]
fn later_version_is_the_only_problem() {
    let problems = list_problems(&format!("version = 2\nnew_key = 1\n{HEADER}"));
    assert!(problems.len() == 1 && problems[0].message.contains("upgrade"), "{problems:?}");
}

#[test]
fn syntax_errors_are_reported_once_per_line() {
    let problems = list_problems(&format!("{HEADER}mac = 02:00:00:00:00:01\nrole = 'both'\n"));
    assert_eq!(problems.iter().map(|problem| problem.line).collect::<Vec<_>>(), [6, 7], "{problems:?}");
}

#[test]
fn invalid_fabric_is_rejected() {
    let vm = |name| format!("[[vm]]\nname = '{name}'\nhost = 'h'\nimage = 'a.qcow2'\n");
    for (text, message) in [
        ("[fabric]\npkey = 0x8010", "write 0x0010"),
        ("[fabric]\npkey = 0xffff", "default partition"),
        ("[fabric]\nvlan = 4095", "1 to 4094"),
        ("fabric.vfs = 257", "0 to 256"),
        ("fabric.ports = ['a', 'a']", "appears twice"),
        ("fabric.ports = ['b']\nlink = [{ name = 'b', bond = ['eth0'] }]", "physical ports"),
        ("[[node]]\nname = 'g'\nrole = 'gpu-server'\nfabric.vfs = 1", "only VMs"),
        (&(vm("v31ca6b7b") + &vm("v7fdf3429")), "same MAC"),
    ] {
        let problems = list_problems(&format!("cluster.name = 'lab'\n[[node]]\nname = 'h'\nrole = 'vm-host'\n{text}"));
        assert!(problems.iter().any(|problem| problem.message.contains(message)), "{problems:?}");
    }
}

#[test]
fn file_full_of_links_is_validated() {
    let link = |index| format!("{{name='v{index}',vlan={{parent='p{index}',id=1}}}},");
    let text = format!("{HEADER}link=[{}]", (0..22_000).map(link).collect::<String>());
    assert!(text.len() > MAX_FILE_BYTES * 8 / 10);
    assert_eq!(Config::parse(&text).unwrap().nodes[0].links.len(), 22_000);
}

#[test]
fn windows_encoding_is_accepted() {
    let windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    assert_eq!(Config::parse(&windows(HEADER)).unwrap(), Config::parse(HEADER).unwrap());
    let bad = format!("{HEADER}\nmca = 1\n");
    assert_eq!(list_problems(&windows(&bad)), list_problems(&bad));
}

#[test]
fn mutated_file_yields_valid_diagnostics() {
    let valid = format!(
        "{HEADER}mac = '02:00:00:00:00:01'\n[[node.link]]\nname = 'v'\nvlan = {{ parent = 'eth0', id = 5 }}\n\
         addresses = ['10.0.0.2/24']\nroutes = [{{ to = '10.1.0.0/16', via = '10.0.0.1' }}]\n"
    );
    let fragments = ["", "\n", "[", "]", "'", "=", ".", "0", "-1", "é", "{}", "[]", "1979-05-27", "\u{1b}", "nan"];
    let mut rng = fastrand::Rng::with_seed(2);
    for _ in 0..2000 {
        let mut text = valid.clone();
        let start = rng.usize(..text.len());
        text.replace_range(start..(start + rng.usize(..12)).min(text.len()), fragments[rng.usize(..fragments.len())]);
        if let Err(problems) = Config::parse(&text) {
            assert!(!problems.0.is_empty() && !problems.to_string().contains('\u{1b}'), "{text}");
            assert!(problems.0.iter().all(|problem| (1..=text.lines().count() + 1).contains(&problem.line)), "{text}");
        }
    }
}
