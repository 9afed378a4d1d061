//! Reading /dev/kmsg, whose format is in the kernel's Documentation/ABI/testing/dev-kmsg.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::time::Duration;

use nix::time::{ClockId, clock_gettime};
use outboard_dbus::node::LogEntry;

/// Returns every record in the kernel's buffer, oldest first, and then blocks for new ones.
pub fn read_entries() -> io::Result<impl Iterator<Item = LogEntry>> {
    let mut kmsg = File::open("/dev/kmsg")?;
    // Each read returns one record, and fails if the buffer cannot hold it.
    let mut buffer = vec![0; 8192];
    let records = std::iter::from_fn(move || match kmsg.read(&mut buffer) {
        Ok(length @ 1..) => Some(parse_record(&String::from_utf8_lossy(&buffer[..length]), get_boot_time())),
        // EPIPE means that records were overwritten. The next read returns the oldest remaining one.
        Err(error) if matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::Interrupted) => Some(None),
        _ => None,
    });
    Ok(records.flatten())
}

/// Returns the boot time in microseconds since 1970, according to the current clock.
fn get_boot_time() -> i64 {
    let uptime = clock_gettime(ClockId::CLOCK_MONOTONIC).map(Duration::from).unwrap_or_default();
    jiff::Timestamp::now().as_microsecond() - i64::try_from(uptime.as_micros()).unwrap_or(0)
}

fn parse_record(record: &str, boot_time: i64) -> Option<LogEntry> {
    let (prefix, message) = record.lines().next()?.split_once(';')?;
    let mut fields = prefix.split(',');
    let priority: u16 = fields.next()?.parse().ok()?;
    let cursor = fields.next()?.parse::<u64>().ok()? + 1;
    let time = boot_time + fields.next()?.parse::<i64>().ok()?;
    // Only the kernel can write with facility 0, and initd starts each of its lines with the service's name.
    let (source, text) =
        if priority < 8 { ("kernel", message) } else { message.split_once(": ").unwrap_or(("user", message)) };
    Some(LogEntry { cursor, time, level: (priority % 8) as u8, source: source.to_owned(), text: unescape(text) })
}

/// The kernel writes backslashes and bytes outside printable ASCII as `\xNN`. Control characters become spaces.
fn unescape(text: &str) -> String {
    let mut segments = text.split("\\x");
    let mut bytes = segments.next().unwrap_or_default().as_bytes().to_vec();
    for segment in segments {
        let (digits, rest) = segment.split_at_checked(2).unwrap_or(("", segment));
        bytes.extend(u8::from_str_radix(digits, 16).into_iter().chain(rest.bytes()));
    }
    String::from_utf8_lossy(&bytes).replace(char::is_control, " ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kernel_record_is_parsed() {
        let kernel = parse_record("3,0,25,-;igb: no link; retrying\n SUBSYSTEM=pci\n", 100).unwrap();
        let text = "igb: no link; retrying".into();
        assert_eq!(kernel, LogEntry { cursor: 1, time: 125, level: 3, source: "kernel".into(), text });
    }

    #[test]
    fn service_record_is_unescaped() {
        let service = parse_record("28,7,9,-,caller=T1;opensm: caf\\xc3\\xa9 \\x5cx41\\x1b[2J\n", 0).unwrap();
        assert_eq!((service.level, &*service.source, &*service.text), (4, "opensm", "café \\x41 [2J"));
    }

    #[test]
    fn malformed_record_is_skipped() {
        assert_eq!(parse_record("nonsense", 0), None);
    }
}
