//! Runs `update-ssh-keys.sh` against a guest's file system in a temporary directory.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use tempfile::TempDir;

use crate::seed::Seed;

const AUTHORIZED_KEYS: &str = "home/debian/.ssh/authorized_keys";
const OLD_KEY: &str = "ssh-ed25519 AAAAold alice";
const NEW_KEY: &str = "ssh-ed25519 AAAAnew $(id) `id` 'bob' \\n";

struct Guest(TempDir);

impl Guest {
    fn new() -> Self {
        let guest = Self(TempDir::new().unwrap());
        guest.write("etc/passwd", "root:x:0:0::/root:/bin/sh\n");
        let cloud_config =
            "system_info:\n  default_user:\n    # comment\n    name: 'debian'\n  other:\n    name: root\n";
        guest.write("etc/cloud/cloud.cfg", cloud_config);
        guest
    }

    fn write(&self, path: &str, contents: impl AsRef<[u8]>) {
        let path = self.0.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }

    fn create_user(&self) {
        let metadata = self.0.path().metadata().unwrap();
        self.write("etc/passwd", format!("debian:x:{}:{}::/home/debian:/bin/sh\n", metadata.uid(), metadata.gid()));
    }

    /// Runs the script from a seed with `keys`, and returns the resulting authorized keys.
    fn boot(&self, keys: &[&str]) -> String {
        let (name, ssh_keys) = (&"vm".parse().unwrap(), &keys.iter().map(|&key| key.into()).collect::<Vec<_>>());
        let seed = Seed { cluster: name, name, ssh_keys, user_data: b"", network: None, has_kit: false };
        seed.build_volume().files.iter().for_each(|(name, contents)| self.write(&format!("seed/{name}"), contents));
        let script = self.0.path().join("seed/update-ssh-keys.sh");
        assert!(Command::new("sh").arg(script).arg(self.0.path()).status().unwrap().success());
        fs::read_to_string(self.0.path().join(AUTHORIZED_KEYS)).unwrap_or_default()
    }
}

#[test]
fn changed_keys_replace_only_configured_ones() {
    let guest = Guest::new();
    assert_eq!(guest.boot(&[OLD_KEY]), "");
    guest.create_user();
    guest.write(AUTHORIZED_KEYS, format!("no-pty {OLD_KEY}\n\nssh-rsa AAAAown laptop"));
    assert_eq!(guest.boot(&[NEW_KEY]), format!("\nssh-rsa AAAAown laptop\n{NEW_KEY}\n"));
    assert_eq!(guest.boot(&[]), "\nssh-rsa AAAAown laptop\n");
}

#[test]
fn guest_without_a_record_gets_each_key_once() {
    let guest = Guest::new();
    guest.create_user();
    assert_eq!(guest.boot(&[OLD_KEY]), format!("{OLD_KEY}\n"));
    fs::remove_dir_all(guest.0.path().join("var")).unwrap();
    assert_eq!(guest.boot(&[OLD_KEY, NEW_KEY]), format!("{OLD_KEY}\n{NEW_KEY}\n"));
}
