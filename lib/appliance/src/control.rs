//! Requests to `initd`: one line of JSON each way on a socket that only root can open.
//!
//! Both ends ship in one image, so the messages carry no version.

use std::{
    fmt,
    io::{self, BufRead, BufReader, Read, Write},
    os::unix::net::UnixStream,
    time::Duration,
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::paths;

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_MESSAGE_BYTES: u64 = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot communicate with initd at {}", paths::CONTROL_SOCKET)]
    Exchange(#[from] io::Error),
    #[error("initd refused the request: {0}")]
    Refused(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Request {
    Status,
    /// [`paths::RUN_DIR`] is populated and the network is configured, so the remaining services may start.
    Configured {
        node: String,
    },
    Restart {
        service: String,
    },
    Reboot,
    PowerOff,
    /// Stops every service, erases the boot disk, and then reboots or powers off.
    Wipe {
        power_off: bool,
    },
}

/// The status of every service on this node, or the reason why the request was refused.
pub type Reply = Result<Vec<ServiceStatus>, String>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ServiceStatus {
    pub name: String,
    pub state: State,
    pub pid: Option<i32>,
    pub restarts: u32,
    /// The exit status of the service's previous process, as text.
    pub last_exit: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum State {
    /// Waiting for the config or for a dependency.
    Waiting,
    Starting,
    Ready,
    Stopping,
    /// Failed, and will be started again.
    Backoff,
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            Self::Waiting => "waiting",
            Self::Starting => "starting",
            Self::Ready => "ready",
            Self::Stopping => "stopping",
            Self::Backoff => "backoff",
        })
    }
}

/// Sends one request to this node's `initd` and waits for the reply.
pub fn send_request(request: &Request) -> Result<Vec<ServiceStatus>, Error> {
    let stream = UnixStream::connect(paths::CONTROL_SOCKET)?;
    write_message(&stream, request)?;
    read_message::<Reply>(&stream)?.map_err(Error::Refused)
}

pub fn write_message(mut stream: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    stream.set_write_timeout(Some(TIMEOUT))?;
    stream.write_all(&line)
}

pub fn read_message<T: DeserializeOwned>(stream: &UnixStream) -> io::Result<T> {
    let mut line = Vec::new();
    stream.set_read_timeout(Some(TIMEOUT))?;
    BufReader::new(stream.take(MAX_MESSAGE_BYTES)).read_until(b'\n', &mut line)?;
    Ok(serde_json::from_slice(&line)?)
}
