//! Sets the clock by NTP. Without NTP, keeps it accurate enough to verify certificates.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, ToSocketAddrs};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, anyhow, ensure};
use backon::{BackoffBuilder, ExponentialBuilder};
use nix::errno::Errno;
use nix::time::{ClockId, clock_settime};
use outboard_config::Host;
use outboard_identity::{Identity, VALIDITY};
use rsntp::{LeapIndicator, SntpClient};
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::event::EventSender;
use crate::status::Subsystem;

const NTP_PORT: u16 = 123;
const POLL_INTERVAL: Duration = Duration::from_secs(1024);
const INITIAL_BACKOFF: Duration = Duration::from_secs(2);
/// The network is often still coming up during the first few attempts, so their failures are not reported.
const UNREPORTED_FAILURES: usize = 4;
/// The kernel slews by 0.5 ms per second, so it corrects this much before the next poll.
const MAX_SLEW: Duration = Duration::from_millis(400);

/// Like the clock itself, this is state of the whole machine.
static IS_SET_BY_NTP: AtomicBool = AtomicBool::new(false);

/// The difference between the local clock and a server's.
struct ClockOffset {
    is_behind: bool,
    magnitude: Duration,
}

/// Sets an implausible clock to the time at which the node's certificate was issued, unless NTP has set it.
pub fn correct_implausible_clock(identity: &Identity) -> Result<()> {
    if let Some(time) = compute_correction(SystemTime::now(), identity.expiry()?)
        && !IS_SET_BY_NTP.load(Ordering::Relaxed)
    {
        log::warn!("the clock is implausible; setting it to the time at which this node's certificate was issued");
        set_clock(time)?;
    }
    Ok(())
}

/// A clock is implausible before the certificate was issued, or more than [`VALIDITY`] after its `expiry`. In between,
/// the certificate has probably really expired, and setting the clock back would make every expired certificate valid.
fn compute_correction(now: SystemTime, expiry: SystemTime) -> Option<SystemTime> {
    // Certificates are valid from 1970, so only the expiry shows their age. None lasts longer than `VALIDITY`.
    let issued_at = expiry - VALIDITY;
    (!(issued_at..=expiry + VALIDITY).contains(&now)).then_some(issued_at)
}

fn set_clock(time: SystemTime) -> Result<()> {
    clock_settime(ClockId::CLOCK_REALTIME, time.duration_since(UNIX_EPOCH)?.into()).context("cannot set the clock")
}

/// Periodically synchronizes the clock with the first of `servers` that responds.
pub async fn run_ntp_client(mut servers: watch::Receiver<Vec<Host>>, events: EventSender) {
    let backoff = ExponentialBuilder::new().with_min_delay(INITIAL_BACKOFF).with_max_delay(POLL_INTERVAL);
    let mut failure_count = 0usize;
    loop {
        let hosts = servers.borrow_and_update().clone();
        let result = spawn_blocking(move || synchronize_clock(&hosts)).await.unwrap_or_else(|panic| Err(panic.into()));
        failure_count = if result.is_ok() { 0 } else { failure_count + 1 };
        let retry_delay = failure_count.checked_sub(1).and_then(|index| backoff.with_max_times(10).build().nth(index));
        if failure_count == 0 || failure_count > UNREPORTED_FAILURES {
            events.send_result(Subsystem::Clock, result);
        }
        match timeout(retry_delay.unwrap_or(POLL_INTERVAL), servers.changed()).await {
            Ok(Err(_)) => return,
            Ok(Ok(())) => failure_count = 0,
            Err(_) => {}
        }
    }
}

fn synchronize_clock(hosts: &[Host]) -> Result<()> {
    let mut result = Ok(());
    for host in hosts {
        match query_offset(host, NTP_PORT) {
            Ok(offset) => return adjust_clock(&offset, host),
            Err(error) => result = Err(error.context(format!("no time from the NTP server {host}"))),
        }
    }
    result
}

fn query_offset(host: &Host, port: u16) -> Result<ClockOffset> {
    let mut result = Err(anyhow!("the name resolves to no address"));
    for server in (host.as_str(), port).to_socket_addrs()? {
        let local_ip = if server.is_ipv4() { IpAddr::V4(Ipv4Addr::UNSPECIFIED) } else { Ipv6Addr::UNSPECIFIED.into() };
        let client = SntpClient::with_config(rsntp::Config::default().bind_address((local_ip, 0).into()));
        result = client.synchronize(server).map_err(Into::into);
        if result.is_ok() {
            break;
        }
    }
    let response = result?;
    ensure!(response.leap_indicator() != LeapIndicator::AlarmCondition, "the server's clock is not synchronized");
    let offset = response.clock_offset();
    Ok(ClockOffset { is_behind: offset.signum() > 0, magnitude: offset.abs_as_std_duration()? })
}

fn adjust_clock(&ClockOffset { is_behind, magnitude }: &ClockOffset, host: &Host) -> Result<()> {
    IS_SET_BY_NTP.store(true, Ordering::Relaxed);
    if magnitude > MAX_SLEW {
        log::info!("the clock differs from {host} by {:.1} s; stepping it", magnitude.as_secs_f64());
        return set_clock(if is_behind { SystemTime::now() + magnitude } else { SystemTime::now() - magnitude });
    }
    let delta =
        libc::timeval { tv_sec: 0, tv_usec: i64::from(magnitude.subsec_micros()) * if is_behind { 1 } else { -1 } };
    // SAFETY: `delta` outlives the call, which only reads it, and the second argument may be null.
    Errno::result(unsafe { libc::adjtime(&delta, std::ptr::null_mut()) }).context("cannot adjust the clock")?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Queries a mock server whose time is 1 January 2000. `header` has the leap indicator, version and mode.
    fn query_mock_server(header: u8) -> Result<ClockOffset> {
        let server = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
        let port = server.local_addr().unwrap().port();
        std::thread::spawn(move || {
            let mut packet = [0; 48];
            let (_, client) = server.recv_from(&mut packet).unwrap();
            (packet[0], packet[1]) = (header, 2);
            packet.copy_within(40.., 24);
            packet[32..].copy_from_slice(&[(3_155_673_600u64 << 32).to_be_bytes(); 2].concat());
            server.send_to(&packet, client).unwrap();
        });
        query_offset(&"127.0.0.1".parse().unwrap(), port)
    }

    #[test]
    fn offset_matches_server_time() {
        let ClockOffset { is_behind, magnitude } = query_mock_server(0b00_100_100).unwrap();
        let corrected = (SystemTime::now() - magnitude).duration_since(UNIX_EPOCH).unwrap();
        assert!(!is_behind && corrected.as_secs().abs_diff(946_684_800) < 3600, "{corrected:?}");
    }

    #[test]
    fn unsynchronized_server_is_rejected() {
        assert!(query_mock_server(0b11_100_100).is_err());
    }

    #[test]
    fn implausible_clock_is_corrected() {
        let issued_at = UNIX_EPOCH + VALIDITY * 6;
        for now in [UNIX_EPOCH, issued_at + VALIDITY * 3] {
            assert_eq!(compute_correction(now, issued_at + VALIDITY), Some(issued_at));
        }
    }

    #[test]
    fn expiry_does_not_set_clock_back() {
        let expiry = UNIX_EPOCH + VALIDITY * 7;
        for now in [expiry - VALIDITY / 2, expiry + Duration::from_secs(1), expiry + VALIDITY] {
            assert_eq!(compute_correction(now, expiry), None);
        }
    }
}
