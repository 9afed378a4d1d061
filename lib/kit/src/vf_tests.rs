//! Runs `set-up-vf.sh` against a guest's file system in a temporary directory, with mock commands.

use std::fs;
use std::process::Command;

use tempfile::TempDir;

use crate::kit::PROBLEM_FILE;

const GUID: &str = "02:00:00:00:00:00:0a:bc";
/// Shell functions that replace commands. `ip` fails on an unknown interface, and applies a pending rename once.
const MOCKS: &str = r#"
uname() { echo "$RELEASE"; }
modprobe() { case " $MISSING " in *" $2 "*) return 1 ;; esac; }
sleep() { echo sleep >>calls; }
ip() {
    name=$(echo "$*" | sed 's/.*dev \([^ ]*\).*/\1/')
    [ -e "sys/class/net/$name" ] && echo "ip $*" >>calls || return 1
    [ ! -e rename ] || { rm rename && mv sys/class/net/ib0 sys/class/net/ibp1s0; }
}
. ./set-up-vf.sh"#;

struct Guest(TempDir);

impl Guest {
    /// The guest has an mlx5 virtual function on InfiniBand.
    fn new(distribution: &str) -> Self {
        let guest = Self(TempDir::new().unwrap());
        guest.write("set-up-vf.sh", include_str!("set-up-vf.sh"));
        guest.write("settings", &format!("FUNCTION={GUID}\nADDRESS=fd00::1/64\nMTU=\nMODULES=ib_ipoib\nSOFT_ROCE=\n"));
        guest.write("etc/os-release", &format!("ID={distribution}\n"));
        guest.write("sys/bus/pci/devices/0000:01:00.0/modalias", "pci:v000015B3d0000101Csv0sd0bc02sc07i00\n");
        guest.write("sys/bus/pci/drivers/mlx5_core/0000:01:00.0", "");
        guest.write("sys/class/net/lo/address", "00:00:00:00:00:00\n");
        guest
    }

    fn add_interface(&self) {
        self.write("sys/class/net/ib0/address", &format!("00:00:10:29:fe:80:00:00:00:00:00:00:{GUID}\n"));
        ["ib0", "ibp1s0"].iter().for_each(|name| self.write(&format!("proc/sys/net/ipv6/conf/{name}/mtu"), ""));
    }

    fn write(&self, path: &str, text: &str) {
        let path = self.0.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, text)).unwrap();
    }

    fn read(&self, path: &str) -> String {
        fs::read_to_string(self.0.path().join(path.trim_start_matches('/'))).unwrap_or_default()
    }

    /// Returns whether the script succeeded.
    fn boot(&self, kernel_release: &str, missing_modules: &str) -> bool {
        let mut command = Command::new("sh");
        command.args(["-c", MOCKS, "./set-up-vf.sh"]).arg(self.0.path()).current_dir(&self.0);
        command.envs([("RELEASE", kernel_release), ("MISSING", missing_modules)]).output().unwrap().status.success()
    }
}

#[test]
fn missing_module_names_package_without_waiting() {
    for (distribution, release, modules, expected) in [
        (
            "ubuntu",
            "6.8.0-9-generic",
            "mlx5_ib ib_ipoib",
            "the module mlx5_ib, the module ib_ipoib; install the package linux-modules-extra-6.8.0-9-generic,",
        ),
        (
            "debian",
            "6.12.1+deb13-cloud-amd64",
            "ib_ipoib",
            "lacks the module ib_ipoib; install the package linux-image-amd64 ",
        ),
    ] {
        let guest = Guest::new(distribution);
        assert!(!guest.boot(release, modules));
        assert!(guest.read(PROBLEM_FILE).contains(expected), "{}", guest.read(PROBLEM_FILE));
        assert_eq!(guest.read("calls"), "sleep\n");
    }
}

#[test]
fn renamed_interface_gets_address() {
    let guest = Guest::new("debian");
    guest.add_interface();
    guest.write("rename", "");
    assert!(guest.boot("6.12", ""));
    assert!(guest.read("calls").ends_with("replace fd00::1/64 dev ibp1s0 nodad\n"), "{}", guest.read("calls"));
    assert_eq!(guest.read(PROBLEM_FILE), "");
}

#[test]
fn network_manager_ignores_interface() {
    let guest = Guest::new("fedora");
    guest.add_interface();
    guest.write("etc/NetworkManager/NetworkManager.conf", "");
    assert!(guest.boot("6.12", ""));
    assert!(guest.read("etc/NetworkManager/conf.d/90-outboard.conf").ends_with(&format!("00:00:{GUID}\n")));
}
