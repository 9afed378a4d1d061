//! The files through which a restarted daemon adopts running workers: for each worker a record, and a socket on which
//! the worker listens.
//!
//! A socket needs no data block, but a record does. On a full file system the record goes to shared memory instead.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::sys::socket::{AddressFamily, Backlog, SockFlag, SockType, UnixAddr, bind, connect, listen, socket};
use outboard_common::fs::MODE_PRIVATE;
use outboard_protocol::{MessageHeader, Secret, decode, encode};
use serde::{Deserialize, Serialize};
use zerocopy::FromBytes;

use crate::accounts::{AccountSpec, Process};
use crate::credentials::Credentials;

#[derive(Serialize, Deserialize)]
pub struct WorkerRecord {
    pub process: Process,
    #[serde(rename = "is_program")]
    pub is_cuda: bool,
    /// The client presents this token to resume its connection.
    pub token: Secret,
    /// Each account of the worker, with the worker's slot index in it.
    #[serde(rename = "places")]
    pub slots: Vec<(AccountSpec, usize)>,
    /// A record of release 0.1.0 lacks this.
    #[serde(default)]
    pub client: ClientInfo,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ClientInfo {
    pub credentials: Credentials,
    /// The IP address of the first connection.
    pub address: String,
    /// A Unix timestamp in seconds.
    pub connected_at: u64,
}

pub struct RecordDirectory {
    directory: File,
    /// A PID and a start time identify a process only within one boot.
    boot_id: String,
    /// A hash of the directory's path, which distinguishes the servers on one machine.
    pub server_id: u64,
}

impl WorkerRecord {
    pub fn tenant(&self) -> &str {
        self.slots.first().map_or("", |(spec, _)| &spec.tenant)
    }
}

impl RecordDirectory {
    pub fn open(path: &Path) -> io::Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        let server_id = BuildHasherDefault::<DefaultHasher>::new().hash_one(fs::canonicalize(path)?);
        // The stored format includes the trailing newline.
        let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
        Ok(Self { directory: File::open(path)?, boot_id, server_id })
    }

    /// The real path may be too long for a socket address.
    fn short_path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.directory.as_raw_fd()).into()
    }

    fn record_path(&self, pid: u32) -> PathBuf {
        self.short_path().join(format!("{pid}.record"))
    }

    fn socket_path(&self, pid: u32) -> PathBuf {
        self.short_path().join(format!("{pid}.socket"))
    }

    fn fallback_path(&self, pid: u32) -> PathBuf {
        format!("/dev/shm/outboard-worker-{:x}-{pid}", self.server_id).into()
    }

    /// Fails if the record is not in the directory, even if the fallback has it.
    pub fn write_record(&self, record: &WorkerRecord) -> io::Result<()> {
        let (pid, bytes) = (record.process.pid, encode(&(&self.boot_id, record)));
        fs::write(self.record_path(pid), &bytes).inspect_err(|_| {
            let file = File::options().write(true).create_new(true).mode(MODE_PRIVATE).open(self.fallback_path(pid));
            let _ = file.and_then(|mut file| file.write_all(&bytes));
        })
    }

    /// Returns the record of worker `pid`, if it is still running.
    fn read_live_record(&self, pid: u32) -> Option<WorkerRecord> {
        let read_fallback = || {
            let flags = nix::libc::O_NOFOLLOW | nix::libc::O_NONBLOCK;
            let mut file = File::options().read(true).custom_flags(flags).open(self.fallback_path(pid)).ok()?;
            // Any user can create a file of that name.
            file.metadata().ok().filter(|metadata| metadata.uid() == nix::unistd::geteuid().as_raw())?;
            let mut bytes = Vec::new();
            file.read_to_end(&mut bytes).ok().and_then(|_| parse_record(&bytes))
        };
        let stored = fs::read(self.record_path(pid)).ok().and_then(|bytes| parse_record(&bytes));
        let (boot_id, record) = stored.or_else(read_fallback)?;
        (boot_id == self.boot_id && record.process.pid == pid && record.process.is_alive()).then_some(record)
    }

    /// Returns the socket on which worker `pid` accepts a restarted daemon.
    pub fn create_listener(&self, pid: u32) -> io::Result<OwnedFd> {
        let listener = create_socket(SockFlag::empty())?;
        bind(listener.as_raw_fd(), &UnixAddr::new(&self.socket_path(pid))?)?;
        listen(&listener, Backlog::MAXCONN)?;
        Ok(listener)
    }

    pub fn connect_to_worker(&self, pid: u32) -> io::Result<tokio::net::UnixStream> {
        let control = create_socket(SockFlag::SOCK_NONBLOCK)?;
        connect(control.as_raw_fd(), &UnixAddr::new(&self.socket_path(pid))?)?;
        tokio::net::UnixStream::from_std(control.into())
    }

    pub fn remove_files(&self, pid: u32) {
        let _ = fs::remove_file(self.record_path(pid));
        let _ = fs::remove_file(self.socket_path(pid));
        let _ = fs::remove_file(self.fallback_path(pid));
    }

    /// Kills worker `pid` if it still listens on its socket. Without a record its usage cannot be limited.
    fn kill_unrecorded_worker(&self, pid: u32) {
        if let Ok(process) = Process::from_pid(pid)
            && self.connect_to_worker(pid).is_ok()
            && process.is_worker()
        {
            log::warn!("killing worker {pid}, whose record is missing or corrupt");
            process.kill();
        }
    }

    /// Returns the records of the workers that are still running, and deletes the files of the others.
    pub fn load_live_records(&self) -> io::Result<Vec<WorkerRecord>> {
        let paths = fs::read_dir(self.short_path())?.flatten().map(|entry| entry.path());
        let pids: BTreeSet<u32> = paths.filter_map(|path| path.file_stem()?.to_str()?.parse().ok()).collect();
        let mut live_records = Vec::new();
        for pid in pids {
            if let Some(record) = self.read_live_record(pid) {
                live_records.push(record);
            } else {
                self.kill_unrecorded_worker(pid);
                self.remove_files(pid);
            }
        }
        Ok(live_records)
    }
}

fn create_socket(flags: SockFlag) -> nix::Result<OwnedFd> {
    socket(AddressFamily::Unix, SockType::SeqPacket, SockFlag::SOCK_CLOEXEC | flags, None)
}

/// Returns the boot ID and the record.
fn parse_record(bytes: &[u8]) -> Option<(String, WorkerRecord)> {
    let (header, body) = MessageHeader::read_from_prefix(bytes).ok()?;
    header.validate().and_then(|_| decode(body)).ok()
}
