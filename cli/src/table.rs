//! Formatting text in columns.

/// Pads each column to its widest cell. Cells may come from other machines, so control characters become spaces.
pub fn render<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = [header.map(String::from)].into_iter().chain(rows).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|cells| cells[column].chars().count()).max().unwrap_or(0) + 2);
    let format_line = |cells: &[String; N]| {
        let padded: String = cells.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        padded.replace(char::is_control, " ").trim_end().to_owned()
    };
    rows.iter().map(format_line).collect::<Vec<_>>().join("\n")
}
