//! Sending the log to a syslog server: RFC 5424 messages over UDP (RFC 5426).

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use outboard_config::{Endpoint, Name};
use outboard_dbus::node::{LogEntry, LogQuery};
use tokio::net::{UdpSocket, lookup_host};
use tokio::sync::watch;
use tokio::time::sleep;

use super::store::LogStore;

const RETRY_INTERVAL: Duration = Duration::from_secs(2);
/// Keeps the backlog of a boot from overflowing the server's socket buffer.
const SEND_INTERVAL: Duration = Duration::from_millis(1);
const FACILITY_DAEMON: u8 = 3 << 3;

#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    pub server: Endpoint,
    pub hostname: Name,
}

/// Sends each entry once, starting with those from before the network was up.
pub async fn forward_entries(logs: LogStore, mut target: watch::Receiver<Option<Target>>) {
    let mut sent_cursor = logs.resume_cursor;
    loop {
        let current = target.borrow_and_update().clone();
        let sending = async {
            let Some(current) = current else { return std::future::pending().await };
            // Failures are not logged, since that would give this task more to send.
            while send_entries(&logs, &current, &mut sent_cursor).await.is_err() {
                sleep(RETRY_INTERVAL).await;
            }
        };
        tokio::select! {
            () = sending => return,
            changed = target.changed() => if changed.is_err() { return },
        }
    }
}

async fn send_entries(logs: &LogStore, target: &Target, sent_cursor: &mut u64) -> io::Result<()> {
    let server = lookup_host(target.server.to_string()).await?.next().ok_or(io::ErrorKind::NotFound)?;
    let local_ip = if server.is_ipv4() { IpAddr::V4(Ipv4Addr::UNSPECIFIED) } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((local_ip, 0)).await?;
    let mut buffer = logs.buffer.subscribe();
    while buffer.wait_for(|buffer| buffer.last_cursor() > *sent_cursor).await.is_ok() {
        for entry in logs.query_entries(&LogQuery { after: *sent_cursor, limit: u32::MAX, ..LogQuery::default() }) {
            socket.send_to(format_message(&entry, &target.hostname).as_bytes(), server).await?;
            *sent_cursor = entry.cursor;
            sleep(SEND_INTERVAL).await;
        }
    }
    Ok(())
}

fn format_message(entry: &LogEntry, hostname: &Name) -> String {
    let priority = entry.level | if entry.source == "kernel" { 0 } else { FACILITY_DAEMON };
    let time = jiff::Timestamp::from_microsecond(entry.time).unwrap_or_default();
    let source: String = entry.source.chars().filter(char::is_ascii_graphic).take(48).collect();
    format!("<{priority}>1 {time:.6} {hostname} {source} - - - {}", entry.text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn server_receives_backlog_and_new_entries() {
        let dir = tempfile::tempdir().unwrap();
        let logs = LogStore::open(dir.path(), "boot");
        let log = |cursor, source: &str| {
            logs.record_entries(
                [LogEntry { cursor, time: 1_500_000, level: 4, source: source.into(), text: "hi".into() }].into_iter(),
            );
        };
        let socket = UdpSocket::bind("127.0.0.1:0").await.unwrap();
        let server = socket.local_addr().unwrap().to_string().parse().unwrap();
        let receive = async || {
            let mut buffer = Vec::with_capacity(200);
            socket.recv_buf(&mut buffer).await.unwrap();
            String::from_utf8(buffer).unwrap()
        };
        log(1, "kernel");
        let target = watch::Sender::new(Some(Target { server, hostname: "gpu1".parse().unwrap() }));
        tokio::spawn(forward_entries(logs.clone(), target.subscribe()));
        assert_eq!(receive().await, "<4>1 1970-01-01T00:00:01.500000Z gpu1 kernel - - - hi");
        log(2, "noded");
        assert_eq!(receive().await, "<28>1 1970-01-01T00:00:01.500000Z gpu1 noded - - - hi");
    }
}
