//! Compiles NVIDIA's kernel modules in a temporary Debian system that has the kernel's headers and its compiler.

use std::{fs, path::Path, process::Command};

use anyhow::{Context, Result};

use crate::{contents::Contents, debian, process};

/// A headless node needs neither mode setting nor DRM.
const MODULES: [&str; 2] = ["nvidia", "nvidia-uvm"];

pub struct ModuleBuild<'a> {
    pub release: &'a str,
    pub sources: &'a [String],
    /// Whether the modules are open source, and so may lose their debug information.
    pub strip: bool,
}

impl ModuleBuild<'_> {
    /// Adds the modules to `contents`, and returns the names of the stock modules they depend on.
    pub fn run(&self, source: &Path, temp_directory: &Path, contents: &mut Contents) -> Result<String> {
        // mmdebstrap splits the arguments of its copy hooks at spaces, so they get simple names in its working
        // directory.
        let (archive, output_directory) = (temp_directory.join("source.tar"), temp_directory.join("modules"));
        fs::create_dir(&output_directory)?;
        fs::write(temp_directory.join("build.sh"), include_str!("build.sh"))?;
        process::run_command(
            "tar",
            Command::new("tar").args(["--owner=0", "--group=0", "-cf"]).arg(archive).arg("-C").arg(source).arg("."),
        )?;

        let packages = [&format!("linux-headers-{}", self.release), "gcc", "kmod", "libc6-dev", "make"];
        let mut command = debian::create_mmdebstrap_command("essential", &packages.map(str::to_owned))?;
        let hooks = [
            "tar-in source.tar /mnt",
            "upload build.sh /build.sh",
            "chroot \"$1\" env TMPDIR=/tmp sh -eu /build.sh",
            "sync-out /out modules",
        ];
        command
            .args(hooks.map(|hook| format!("--customize-hook={hook}")))
            .arg("--format=null")
            .current_dir(temp_directory);
        command.envs([("RELEASE", self.release), ("MODULES", &MODULES.join(" "))]);
        command.envs([("STRIP_MODULES", self.strip.to_string()), ("SOURCE_DATE_EPOCH", debian::TIMESTAMP.into())]);
        debian::run_mmdebstrap(&mut command, Path::new("/dev/null"), self.sources).with_context(|| {
            format!(
                "cannot build NVIDIA's modules for Linux {}; this needs root or user namespaces, and --refresh if \
                 Debian has since replaced that kernel",
                self.release
            )
        })?;

        for file in MODULES.map(|module| format!("{module}.ko")) {
            contents
                .copy(format!("/usr/lib/modules/{}/updates/{file}", self.release), &output_directory.join(&file))?;
        }
        let depends = fs::read_to_string(output_directory.join("depends"))?;
        let stock = depends.split([',', '\n']).filter(|name| !name.is_empty() && !MODULES.contains(name));
        Ok(stock.collect::<Vec<_>>().join(" "))
    }
}
