//! Logger initialization. Records go to standard error.

use std::io::Write;
use std::time::{Duration, Instant};

use log::Level;

/// The environment variable that overrides the default filter, in `env_logger` syntax.
pub const FILTER_VARIABLE: &str = "OUTBOARD_LOG";

/// The prefix of each log line.
#[derive(Clone, Copy, Debug)]
pub enum Format {
    /// `<4>message`, the sd-daemon(3) priority prefix that `initd` and journald parse.
    Syslog,
    /// `NAME[PID]: warning: message`, for a daemon whose processes share standard error.
    Daemon(&'static str),
    /// `outboard: message`, for a library that is loaded into another program.
    Library,
    /// `[  12.3s] warning: message`, for a long-running command.
    Elapsed,
}

/// Installs the global logger, unless one is installed already. `default_filter` applies if [`FILTER_VARIABLE`] is
/// unset.
pub fn init(format: Format, default_filter: &str) {
    let start = Instant::now();
    let _ = env_logger::Builder::from_env(env_logger::Env::new().filter_or(FILTER_VARIABLE, default_filter))
        .format(move |output, record| {
            let text = format_record(format, record.level(), start.elapsed(), &record.args().to_string());
            output.write_all(text.as_bytes())
        })
        .try_init();
}

/// Indents continuation lines and replaces other control characters, so that remote text in `message` can neither
/// forge a record nor control a terminal.
fn format_record(format: Format, level: Level, elapsed: Duration, message: &str) -> String {
    let (priority, label) = match level {
        Level::Error => (3, "error: "),
        Level::Warn => (4, "warning: "),
        Level::Info => (6, ""),
        Level::Debug | Level::Trace => (7, "debug: "),
    };
    let prefix = match format {
        Format::Syslog => format!("<{priority}>"),
        Format::Daemon(name) => format!("{name}[{}]: {label}", std::process::id()),
        Format::Library => "outboard: ".to_owned(),
        Format::Elapsed => format!("[{:6.1}s] {label}", elapsed.as_secs_f32()),
    };
    let format_line = |(index, line): (usize, &str)| {
        let indent = if index == 0 { "" } else { "  " };
        format!("{prefix}{indent}{}\n", line.replace(char::is_control, " "))
    };
    message.trim_end().split('\n').enumerate().map(format_line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prefix_shows_level() {
        let format = |format, level| format_record(format, level, Duration::from_millis(1500), "text");
        assert_eq!(format(Format::Syslog, Level::Warn), "<4>text\n");
        assert_eq!(format(Format::Elapsed, Level::Info), "[   1.5s] text\n");
        assert_eq!(format(Format::Daemon("d"), Level::Error), format!("d[{}]: error: text\n", std::process::id()));
    }

    #[test]
    fn message_cannot_forge_record() {
        let text = format_record(Format::Syslog, Level::Warn, Duration::ZERO, "a\n<3>b\u{1b}[2J");
        assert_eq!(text, "<4>a\n<4>  <3>b [2J\n");
    }
}
