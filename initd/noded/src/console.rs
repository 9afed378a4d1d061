//! Prints the status on the screen and the serial ports, for an operator who cannot reach the node.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use nix::sys::termios::{BaudRate, SetArg, cfsetspeed, tcgetattr, tcsetattr};
use outboard_config::Name;
use outboard_dbus::fabric::Link;
use outboard_dbus::node::Status;
use procfs::process::{FDTarget, all_processes};
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

/// A management controller's serial-over-LAN is often the second serial port.
const DEFAULT_CONSOLES: [&str; 3] = ["tty0", "ttyS0", "ttyS1"];
/// Lists the kernel's own consoles, whose speed its command line has set.
const KERNEL_CONSOLES: &str = "/sys/class/tty/console/active";
/// Keeps the name and the addresses on a screen of 25 lines.
const MAX_PROBLEMS: usize = 8;

pub fn render_status(status: &Status, links: &[Link], enrollment: Option<&(Name, String)>) -> String {
    let mut lines = vec![format!("Outboard {}", status.version), format!("node: {} {}", status.name, status.role)];
    if !status.cluster.is_empty() {
        lines.push(format!("cluster: {}, config {} ({})", status.cluster, status.config_number, status.config_state));
    }
    for link in links {
        lines.push(format!(
            "link {}: {} {} {}",
            link.name,
            link.hardware_address,
            link.state,
            link.addresses.join(" ")
        ));
    }
    lines.push(format!("health: {}", status.health));
    lines.extend(status.problems.iter().take(MAX_PROBLEMS).map(|(_, message)| format!("problem: {message}")));
    if let omitted_count @ 1.. = status.problems.len().saturating_sub(MAX_PROBLEMS) {
        lines.push(format!("and {omitted_count} more; `outboard status` lists them"));
    }
    if let Some((name, code)) = enrollment {
        lines.push(format!("enrolment code: {code}"));
        lines.push(format!("to admit this node, run: image-build approve --config FILE {name} {code}"));
    }
    lines.iter().fold("\n".to_owned(), |text, line| text + &line.trim_end().replace(char::is_control, " ") + "\n")
}

/// Prints each new text, at most once per second.
pub async fn print_updates(mut text: watch::Receiver<String>) {
    while text.changed().await.is_ok() {
        let text = text.borrow_and_update().clone();
        let write = move || {
            let kernel_consoles = fs::read_to_string(KERNEL_CONSOLES).unwrap_or_default();
            let kernel_consoles: BTreeSet<_> = kernel_consoles.split_whitespace().collect();
            for name in kernel_consoles.union(&DEFAULT_CONSOLES.into()) {
                let is_extra_port = name.starts_with("ttyS") && !kernel_consoles.contains(name);
                if !(is_extra_port && is_open_in_any_process(name)) {
                    // Any of the devices may be absent.
                    let _ = write_to_console(name, &text, is_extra_port);
                }
            }
        };
        let _ = spawn_blocking(write).await;
        sleep(Duration::from_secs(1)).await;
    }
}

/// An operator's service may use a serial port for something else.
fn is_open_in_any_process(name: &str) -> bool {
    let is_port = |target: FDTarget| matches!(target, FDTarget::Path(path) if path == Path::new("/dev").join(name));
    let processes = all_processes().into_iter().flatten().flatten();
    processes.flat_map(|process| process.fd()).flatten().flatten().any(|descriptor| is_port(descriptor.target))
}

/// With `sets_speed`, changes a serial port from its default of 9,600 baud to the usual speed of a console.
fn write_to_console(name: &str, text: &str, sets_speed: bool) -> io::Result<()> {
    // A stalled serial line must not block other output.
    let mut console =
        File::options().append(true).custom_flags(libc::O_NOCTTY | libc::O_NONBLOCK).open(format!("/dev/{name}"))?;
    if sets_speed && let Ok(mut settings) = tcgetattr(&console) {
        cfsetspeed(&mut settings, BaudRate::B115200)?;
        tcsetattr(&console, SetArg::TCSANOW, &settings)?;
    }
    console.write_all(text.as_bytes())
}
