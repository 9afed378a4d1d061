//! Controls one domain of the system libvirt instance through `virsh`.

use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use outboard_config::Name;
use tokio::process::Command;

pub struct Virsh<'a>(&'a str);

impl<'a> Virsh<'a> {
    pub fn new(domain: &'a Name) -> Result<Self> {
        let is_number = domain.as_str().bytes().all(|byte| byte.is_ascii_digit());
        ensure!(
            !is_number,
            "virsh would interpret the name {domain} as the ID of another domain; put a letter in its name"
        );
        Ok(Self(domain.as_str()))
    }

    pub async fn is_active(&self) -> Result<bool> {
        self.is_listed(&["list", "--name"]).await
    }

    /// Returns whether the domain has a `virsh managedsave` image, which the next `virsh start` would resume.
    pub async fn is_saved(&self) -> Result<bool> {
        self.is_listed(&["list", "--name", "--all", "--with-managed-save"]).await
    }

    async fn is_listed(&self, list_command: &[&str]) -> Result<bool> {
        Ok(run_virsh(list_command).await?.lines().any(|line| line == self.0))
    }

    /// Returns the persistent definition, including passwords, which the transient definition needs too.
    pub async fn read_stored_xml(&self) -> Result<String> {
        run_virsh(&["dumpxml", "--inactive", "--security-info", "--domain", self.0]).await
    }

    pub async fn read_running_xml(&self) -> Result<String> {
        run_virsh(&["dumpxml", "--domain", self.0]).await
    }

    /// Starts the domain from the file `definition`, without changing its persistent definition.
    pub async fn start_from(&self, definition: &Path) -> Result<()> {
        run_virsh(&["create", "--validate", "--file", &definition.to_string_lossy()]).await.map(drop)
    }

    pub async fn press_power_button(&self) -> Result<()> {
        run_virsh(&["shutdown", "--domain", self.0]).await.map(drop)
    }
}

/// Runs `virsh` and returns its output. It gets its own process group, so that Ctrl-C reaches only the agent.
async fn run_virsh(arguments: &[&str]) -> Result<String> {
    let mut command = Command::new("virsh");
    command.args(["--quiet", "--connect", "qemu:///system"]).args(arguments).stdin(Stdio::null()).process_group(0);
    let output = command.output().await.context("cannot run virsh; install libvirt's clients")?;
    let stderr = String::from_utf8_lossy(&output.stderr).split_whitespace().collect::<Vec<_>>().join(" ");
    ensure!(output.status.success(), "virsh {}: {stderr}", arguments[0]);
    Ok(String::from_utf8(output.stdout)?)
}
