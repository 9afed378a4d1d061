//! Distinguishes a service that is waiting for the CPU or the disk from one that has hung.

use std::fs;

use nix::unistd::Pid;

/// The share of the last ten seconds in which some task was stalled, above which the machine counts as overloaded.
const PRESSURE_THRESHOLD_PERCENT: u8 = 20;

/// Returns whether overload can explain why process `pid` has missed a timeout.
pub fn is_starved(pid: Pid) -> bool {
    let tasks = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let stats = tasks.flat_map(|task| fs::read_to_string(task.path().join("stat")));
    let thread_states: String = stats.filter_map(|stat| parse_thread_state(&stat)).collect();
    let pressure_files = ["/proc/pressure/cpu", "/proc/pressure/io"].into_iter().flat_map(fs::read_to_string);
    indicates_starvation(&thread_states, pressure_files.filter_map(|text| parse_pressure(&text)).max().unwrap_or(0))
}

/// A thread in state `R` is runnable, and one in `D` waits for I/O. A process whose threads all sleep may still be
/// waiting for another process that is starved, but a stopped one (`T`) never continues by itself.
fn indicates_starvation(thread_states: &str, pressure_percent: u8) -> bool {
    !thread_states.contains('T')
        && (thread_states.contains(['R', 'D']) || pressure_percent >= PRESSURE_THRESHOLD_PERCENT)
}

/// Returns field 3 of proc_pid_stat(5). The command name before it may contain any character.
fn parse_thread_state(stat: &str) -> Option<char> {
    stat.rsplit_once(") ")?.1.chars().next()
}

/// Returns the integer part of `avg10` from the `some` line of a pressure stall information (PSI) file.
fn parse_pressure(text: &str) -> Option<u8> {
    text.strip_prefix("some avg10=")?.split(['.', ' ']).next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_idle_or_stopped_process_counts_as_hung() {
        assert!(indicates_starvation("SSD", 0) && indicates_starvation("RS", 0) && indicates_starvation("SS", 60));
        assert!(!indicates_starvation("SS", 3) && !indicates_starvation("TT", 60));
    }

    #[test]
    fn parses_proc_files() {
        assert_eq!(parse_thread_state("7 (a) S (b) D 1 7 7"), Some('D'));
        assert_eq!(parse_pressure("some avg10=41.27 avg60=9.00 avg300=2.00 total=5\nfull avg10=0.00"), Some(41));
    }

    #[test]
    fn running_process_is_starved() {
        assert!(is_starved(Pid::this()));
    }
}
