//! Formats usage totals as a table or as CSV.

use outboard_protocol::lease::UsageTotal;
use serde::Serialize;

use crate::table;

const BAR_WIDTH: u8 = 20;
const CSV_COLUMNS: &str = "count,gpu_seconds,gib_seconds,busy_seconds,received_bytes,sent_bytes";
/// A spreadsheet converts text that consists of the start of one of these words and a number.
const CONVERTED_WORDS: &str =
    "true false january february march april may june july august september october november december";

#[derive(Serialize)]
pub struct Row {
    key: String,
    count: u64,
    pub gpu_seconds: f64,
    gib_seconds: f64,
    busy_seconds: f64,
    received_bytes: u64,
    sent_bytes: u64,
}

impl From<(String, UsageTotal)> for Row {
    fn from((key, usage): (String, UsageTotal)) -> Self {
        Self {
            key,
            count: usage.count,
            gpu_seconds: usage.gpu_millis as f64 / 1e3,
            gib_seconds: usage.mib_seconds as f64 / 1024.0,
            busy_seconds: usage.busy_micros as f64 / 1e6,
            received_bytes: usage.received,
            sent_bytes: usage.sent,
        }
    }
}

pub fn render_table(key_name: &str, rows: &[Row]) -> String {
    let max_seconds = rows.iter().map(|row| row.gpu_seconds).fold(0.0, f64::max);
    let format_row = |row: &Row| {
        let [gpu, memory, busy] =
            [row.gpu_seconds, row.gib_seconds, row.busy_seconds].map(|seconds| format!("{:.2}", seconds / 3600.0));
        let [received, sent] = [row.received_bytes, row.sent_bytes].map(|bytes| format!("{:.2}", bytes as f64 / 1e9));
        let is_filled = |&cell: &u8| f64::from(cell) * max_seconds < row.gpu_seconds * f64::from(BAR_WIDTH);
        let bar = "█".repeat((0..BAR_WIDTH).filter(is_filled).count());
        [row.key.clone(), row.count.to_string(), gpu, memory, busy, received, sent, bar]
    };
    let header = [&key_name.to_uppercase(), "COUNT", "GPU-HOURS", "GIB-HOURS", "BUSY-HOURS", "GB-IN", "GB-OUT", ""];
    table::render(header, rows.iter().map(format_row))
}

/// Quotes `text`, and adds an apostrophe if a spreadsheet might read it as a formula, a number, a date or a boolean.
fn escape_text(text: &str) -> String {
    let first_word = text.split(|character: char| !character.is_ascii_alphabetic()).next().unwrap_or("").to_lowercase();
    let is_converted = first_word.len() >= 3 && CONVERTED_WORDS.split(' ').any(|word| word.starts_with(&first_word));
    let prefix = if first_word.is_empty() || is_converted { "'" } else { "" };
    format!("\"{prefix}{}\"", text.replace(char::is_control, " ").replace('"', "\"\""))
}

/// Keys that are not text are dates.
pub fn render_csv(key_name: &str, rows: &[Row], is_key_text: bool) -> String {
    let format_row = |Row { key, count, gpu_seconds, gib_seconds, busy_seconds, received_bytes, sent_bytes }: &Row| {
        let key = if is_key_text { escape_text(key) } else { key.clone() };
        format!("{key},{count},{gpu_seconds:.3},{gib_seconds:.3},{busy_seconds:.3},{received_bytes},{sent_bytes}")
    };
    [format!("{key_name},{CSV_COLUMNS}")].into_iter().chain(rows.iter().map(format_row)).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn csv_text_stays_text() {
        for text in ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "007", "1e5", "2027-01", "mar-1", "sept2", "TRUE"] {
            assert_eq!(escape_text(text), format!("\"'{text}\""));
        }
        assert_eq!(["ada", "marketing", "a\",\n=1"].map(escape_text), ["\"ada\"", "\"marketing\"", "\"a\"\", =1\""]);
    }

    #[test]
    fn bars_are_relative_to_largest_row() {
        let rows =
            [4, 1, 0].map(|gpu_millis| Row::from((String::new(), UsageTotal { gpu_millis, ..Default::default() })));
        let lengths: Vec<_> = render_table("tenant", &rows).lines().map(|line| line.matches('█').count()).collect();
        assert_eq!(lengths, [0, 20, 5, 0]);
    }
}
