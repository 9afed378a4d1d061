//! The node's log. The output of `initd` and of every service goes to the kernel's ring buffer, which has a fixed size,
//! prints errors on the console, and persists while its readers restart.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read, Write},
    panic,
};

use log::{Level, LevelFilter};

const FACILITY_DAEMON: u8 = 3 << 3;
const INFO: u8 = 6;
/// The kernel rejects records over about 1,000 bytes. This limit leaves space for the service's name.
const MAX_TEXT_SIZE: u64 = 880;

struct Logger;

impl log::Log for Logger {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        let level = match record.level() {
            Level::Error => 3,
            Level::Warn => 4,
            _ => INFO,
        };
        let _ = split_records("initd", level, record.args().to_string().as_bytes(), write_record);
    }

    fn flush(&self) {}
}

pub fn install_logger() {
    let _ = log::set_logger(&Logger);
    log::set_max_level(LevelFilter::Info);
    panic::set_hook(Box::new(|info| log::error!("{info}")));
}

/// Logs a service's output until its last process closes it.
pub fn forward_output(service: &str, output: impl Read) -> io::Result<()> {
    split_records(service, INFO, BufReader::new(output), write_record)
}

fn write_record(record: &[u8]) {
    // Before /dev is mounted there is only the console.
    if File::options().write(true).open("/dev/kmsg").and_then(|mut kmsg| kmsg.write_all(record)).is_err() {
        let _ = io::stderr().write_all(record);
    }
}

/// Splits text into records. A line may set its own level with sd-daemon(3)'s `<N>` prefix.
fn split_records(source: &str, level: u8, mut text: impl BufRead, mut emit: impl FnMut(&[u8])) -> io::Result<()> {
    loop {
        let mut line = Vec::new();
        if text.by_ref().take(MAX_TEXT_SIZE).read_until(b'\n', &mut line)? == 0 {
            return Ok(());
        }
        let (level, body) = match line.trim_ascii_end() {
            [] => continue,
            [b'<', digit @ b'0'..=b'7', b'>', body @ ..] => (digit - b'0', body),
            body => (level, body),
        };
        let mut record = format!("<{}>{source}: ", FACILITY_DAEMON | level).into_bytes();
        // The console would interpret control characters.
        record.extend(body.iter().map(|&byte| if byte.is_ascii_control() { b' ' } else { byte }));
        record.push(b'\n');
        emit(&record);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn collect_records(text: &[u8]) -> Vec<Vec<u8>> {
        let mut all = Vec::new();
        split_records("sm", INFO, text, |record| all.push(record.to_vec())).unwrap();
        all
    }

    #[test]
    fn level_prefix_is_parsed() {
        let expected: [&[u8]; 3] = [b"<30>sm: up\n", b"<27>sm: down\n", b"<30>sm: <9> [2J\n"];
        assert_eq!(collect_records(b"up\r\n\n<3>down\n<9>\x1b[2J"), expected);
    }

    #[test]
    fn any_output_becomes_valid_records() {
        let mut rng = fastrand::Rng::with_seed(3);
        for _ in 0..200 {
            let range = rng.u8(..20)..=255;
            let text: Vec<u8> = (0..rng.usize(..5000)).map(|_| rng.u8(range.clone())).collect();
            let records = collect_records(&text);
            for record in &records {
                assert!(record.len() < 976 && record[4..].starts_with(b"sm: "));
                assert_eq!(record.iter().position(u8::is_ascii_control), Some(record.len() - 1));
            }
            let count = |bytes: &[u8]| bytes.iter().filter(|byte| byte.is_ascii_uppercase()).count();
            assert_eq!(count(&records.concat()), count(&text));
        }
    }
}
