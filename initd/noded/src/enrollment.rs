//! Getting a certificate from `image-build serve`, for a node that has no key.

use std::fs;
use std::io::Read;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use outboard_appliance::cmdline::Cmdline;
use outboard_appliance::paths;
use outboard_common::fs::{MODE_PUBLIC, write_if_changed};
use outboard_config::{Config, MAX_FILE_BYTES, MachineIds, Name, Strictness};
use outboard_enroll::{EnrollmentClient, open_download};
use outboard_identity::Identity;

use crate::event::{Event, EventSender};
use crate::identity;
use crate::status::Subsystem;

const POLL_INTERVAL: Duration = Duration::from_secs(2);
/// The part of an enrollment URL between the server and the node's name.
const ENROLLMENT_PATH: &str = "/enrol/";

pub struct EnrollmentServer {
    pub url: String,
    /// The name that the server has for a netbooted node's MAC. A node with a generic image has none yet.
    pub netboot_name: Option<Name>,
}

impl EnrollmentServer {
    /// Returns the server that netbooted this node, or else the one that its generic image names.
    pub fn find() -> Option<Self> {
        if let Some(url) = Cmdline::read().ok().and_then(|cmdline| cmdline.enroll_url) {
            let (server_url, name) = url.rsplit_once(ENROLLMENT_PATH)?;
            return Some(Self { url: server_url.to_owned(), netboot_name: Some(name.parse().ok()?) });
        }
        Some(Self { url: fs::read_to_string(paths::ENROLLMENT_SERVER).ok()?.trim().to_owned(), netboot_name: None })
    }

    /// Polls the server until the operator approves this node. Blocks. A node with a generic image then stores its key
    /// and the server's cluster file, and restarts `noded`.
    pub fn enroll(&self, machine: &MachineIds, events: &EventSender) {
        // The key is generated once. A new one would change the code, perhaps while the operator is typing it.
        let generate_key = || EnrollmentClient::new().map(Some).context("cannot generate a key for enrollment");
        let client = poll_until_some(events, generate_key);
        let identify = || poll_until_some(events, || Ok(Some(self.fetch_entry(machine)?.0)));
        let name = self.netboot_name.clone().unwrap_or_else(identify);
        events.send(Event::EnrollmentPending(name.clone(), client.fingerprint().to_string()));
        let identity = poll_until_some(events, || {
            let url = format!("{}{ENROLLMENT_PATH}{name}", self.url);
            let issued = client.request_certificate(&url).context("cannot enroll")?;
            Ok(issued.map(|issued| Identity::from_pem(&(issued.key_pem + &issued.chain_pem))).transpose()?)
        });
        if self.netboot_name.is_some() {
            return events.send(Event::Enrolled(Box::new(identity)));
        }
        poll_until_some(events, || {
            write_if_changed(paths::BOOT_CONFIG, self.fetch_entry(machine)?.1, MODE_PUBLIC)?;
            identity::store_identity(&identity)?;
            Err(identity::restart_with_stored_identity())
        })
    }

    /// Returns the name that the server's cluster file has for `machine`, and that file's text.
    fn fetch_entry(&self, machine: &MachineIds) -> Result<(Name, String)> {
        let mut text = String::new();
        open_download(&format!("{}/cluster.toml", self.url))?
            .take(MAX_FILE_BYTES as u64 + 1)
            .read_to_string(&mut text)?;
        let config = Config::parse_with(&text, Strictness::Lenient).context("the server's cluster file is invalid")?;
        let [node] = config.find_matching_nodes(machine)[..] else {
            bail!("exactly one node in the cluster file at {} must have this machine's mac, guid or serial", self.url);
        };
        Ok((node.name.clone(), text))
    }
}

/// Reports the result of each attempt as the state of [`Subsystem::Key`].
fn poll_until_some<T>(events: &EventSender, attempt: impl Fn() -> Result<Option<T>>) -> T {
    loop {
        let mut value = None;
        events.send_result(Subsystem::Key, attempt().map(|result| value = result));
        match value {
            Some(value) => return value,
            None => std::thread::sleep(POLL_INTERVAL),
        }
    }
}
