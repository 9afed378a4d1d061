//! NVIDIA's Fabric Manager and NVLink Subnet Manager, without which CUDA does not start on boards with NVSwitches.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use outboard_appliance::paths;

use crate::{
    cache::{self, Cache, CacheKey},
    contents::Contents,
    process,
};

const TOPOLOGY_DIR: &str = "/usr/share/nvidia/nvswitch";
/// From this driver branch, Fabric Manager has version numbers of its own and loads `libnvidia-fmdrv.so.1`.
const FIRST_INDEPENDENT_BRANCH: u32 = 620;

/// Fabric Manager must stay in the foreground to be supervised, and the root file system is read-only.
const SETTINGS: [(&str, &str); 6] = [
    ("DAEMONIZE", "0"),
    ("LOG_USE_SYSLOG", "0"),
    ("LOG_FILE_NAME", "/dev/stderr"),
    ("STATE_FILE_NAME", "/tmp/fabricmanager.state"),
    ("TOPOLOGY_FILE_PATH", TOPOLOGY_DIR),
    ("DATABASE_PATH", "/run/nvidia-fabricmanager"),
];

/// One of NVIDIA's tar archives or Debian packages.
pub struct Component {
    /// The key in the cluster file.
    pub key: &'static str,
    name: &'static str,
    /// The end of each required path in the archive, and its path in the image. The archive and the package keep
    /// the files in different directories.
    files: &'static [(&'static str, &'static str)],
}

pub const FABRIC_MANAGER: Component = Component {
    key: "image.fabric_manager",
    name: "nvidia-fabric-manager",
    files: &[
        ("bin/nv-fabricmanager", paths::FABRIC_MANAGER),
        ("share/nvidia/nvswitch", TOPOLOGY_DIR),
        ("fabricmanager.cfg", paths::FABRIC_MANAGER_CONFIG),
    ],
};

pub const NVLSM: Component = Component {
    key: "image.nvlsm",
    name: "nvlsm",
    files: &[
        ("sbin/nvlsm", paths::NVLSM),
        ("lib/libgrpc_mgr.so", "/opt/nvidia/nvlsm/lib/libgrpc_mgr.so"),
        ("share/nvidia/nvlsm", "/usr/share/nvidia/nvlsm"),
    ],
};

/// Fails if the file name of `archive` shows a Fabric Manager that does not work with `driver_version`.
pub fn check_version(archive: &Path, driver_version: &str) -> Result<()> {
    let name = archive.file_name().unwrap_or_default().to_string_lossy();
    let branch = driver_version.split('.').next().and_then(|number| number.parse().ok());
    ensure!(
        branch >= Some(FIRST_INDEPENDENT_BRANCH) || name.contains(driver_version),
        "image.fabric_manager: the name {name} does not contain the driver's version, {driver_version}; the two must match"
    );
    Ok(())
}

impl Component {
    /// Returns a directory whose subdirectory `files` has the image's layout.
    pub fn unpack(&self, cache: &Cache, archive: &Path) -> Result<PathBuf> {
        let name = archive.file_name().unwrap_or_default().to_string_lossy();
        let key = CacheKey::new((self.files, SETTINGS)).with_file_contents(archive)?;
        let (dir, ()) = cache.get_or_create(self.name, &key, false, |dir| {
            let temp_directory = tempfile::tempdir_in(dir)?;
            let (tool, extract) = if name.ends_with(".deb") { ("dpkg-deb", "--extract") } else { ("tar", "-xf") };
            let mut command = Command::new(tool);
            process::run_command(
                tool,
                command.arg(extract).arg(archive).args((tool != "tar").then_some(".")).current_dir(&temp_directory),
            )?;
            self.collect_files(temp_directory.path())
                .with_context(|| format!("{}: {name}", self.key))?
                .write_to_directory(&dir.join("files"))
        })?;
        Ok(dir)
    }

    fn collect_files(&self, unpacked: &Path) -> Result<Contents> {
        let mut contents = Contents::default();
        for entry in cache::walk_sorted(unpacked) {
            let entry = entry?;
            let path = entry.path();
            match self.files.iter().find(|(suffix, _)| path.ends_with(suffix)) {
                Some(&(_, target @ paths::FABRIC_MANAGER_CONFIG)) => {
                    contents.write(target, override_settings(&fs::read_to_string(path)?))?;
                }
                Some((_, target)) => contents.copy(target, path)?,
                None if path.ends_with("LICENSE") => {
                    contents
                        .copy(Path::new("/usr/share/doc").join(self.name).join(path.strip_prefix(unpacked)?), path)?;
                }
                None => {}
            }
        }
        for (_, required) in self.files {
            ensure!(contents.get(required).is_some(), "the archive has no file to install as {required}");
        }
        Ok(contents)
    }
}

fn override_settings(shipped: &str) -> String {
    let is_overridden = |line: &str| SETTINGS.iter().any(|(key, _)| line.split('=').next().map(str::trim) == Some(key));
    let kept = shipped.lines().filter(|line| !is_overridden(line)).map(|line| format!("{line}\n"));
    kept.chain(SETTINGS.iter().map(|(key, value)| format!("{key}={value}\n"))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::debian::join_under;

    /// Unpacks a tar archive of `files` as `component`, and returns a function that reads a file of the image.
    fn install(component: &Component, files: &[(&str, &str)]) -> Result<impl Fn(&str) -> String + use<>> {
        let (dir, mut shipped) = (tempfile::tempdir()?, Contents::default());
        files.iter().try_for_each(|&(path, text)| shipped.write(format!("/top/{path}"), text))?;
        shipped.write_to_directory(dir.path())?;
        process::run_command("tar", Command::new("tar").args(["-cf", "archive.tar", "top"]).current_dir(&dir))?;
        let image = component.unpack(&Cache::open(dir.path())?, &dir.path().join("archive.tar"))?.join("files");
        Ok(move |path: &str| fs::read_to_string(dir.path().join(join_under(&image, path.as_ref()))).unwrap())
    }

    #[test]
    fn fabric_manager_is_installed() {
        let files = [
            ("bin/nv-fabricmanager", "program"),
            ("etc/fabricmanager.cfg", "# DAEMONIZE: doc\nDAEMONIZE=1\nFABRIC_MODE=0\n"),
            ("share/nvidia/nvswitch/dgxh100_topology", "links"),
        ];
        let read = install(&FABRIC_MANAGER, &files).unwrap();
        assert_eq!(read(paths::FABRIC_MANAGER), "program");
        assert_eq!(read("/usr/share/nvidia/nvswitch/dgxh100_topology"), "links");
        assert!(read(paths::FABRIC_MANAGER_CONFIG).starts_with("# DAEMONIZE: doc\nFABRIC_MODE=0\nDAEMONIZE=0\n"));
    }

    #[test]
    fn nvlsm_needs_its_plugin() {
        let files =
            [("sbin/nvlsm", "program"), ("share/nvidia/nvlsm/nvlsm.conf", "config"), ("lib/libgrpc_mgr.so", "")];
        let read = install(&NVLSM, &files).unwrap();
        assert_eq!([read(paths::NVLSM), read(paths::NVLSM_CONFIG)], ["program", "config"]);
        assert!(format!("{:#}", install(&NVLSM, &files[..2]).err().unwrap()).contains("libgrpc_mgr.so"));
    }

    #[test]
    fn version_must_match_before_branch_620() {
        let independent = Path::new("fabricmanager_snnvl-linux-x86_64-2.0.0.rel106-archive.tar.xz");
        check_version(independent, "620.70.10").unwrap();
        check_version("fabricmanager-580.1.tar".as_ref(), "580.1").unwrap();
        assert!(check_version(independent, "595.2").unwrap_err().to_string().contains("595.2"));
    }
}
