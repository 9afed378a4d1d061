//! Generates the manual's list of calls.

use std::fmt::{self, Write};

use crate::{
    call::{CallInfo, Class, Symbol},
    table,
};

fn format_symbols<'a>(symbols: impl IntoIterator<Item = &'a Symbol>) -> String {
    let listed = symbols.into_iter().filter(|symbol| !Symbol::is_per_thread(symbol.name));
    listed.map(|symbol| format!("`{}`", symbol.name)).collect::<Vec<_>>().join(", ")
}

fn write_section(page: &mut String, title: &str, calls: &[&CallInfo]) -> fmt::Result {
    writeln!(page, "\n## {title}\n\n| Class | Calls |\n|---|---|")?;
    for class in [Class::local, Class::cached, Class::posted, Class::blocking] {
        let symbols = format_symbols(calls.iter().filter(|info| info.class == class).flat_map(|info| info.symbols));
        if !symbols.is_empty() {
            writeln!(page, "| {class:?} | {symbols} |")?;
        }
    }
    Ok(())
}

/// Returns the contents of `docs/reference/calls.md`.
pub fn render_page() -> Result<String, fmt::Error> {
    let mut page = String::from(
        "# Calls\n\n\
         Every call that the client exports, with its [class](../design/architecture.md#call-classes). The per-thread\n\
         variants (`_ptsz`, `_ptds`) have the class of their base call. `UPDATE=1 make test` generates this page from\n\
         `lib/calls`.\n",
    );
    for (title, calls) in table::DRIVER {
        write_section(&mut page, title, calls)?;
    }
    write_section(&mut page, "NVML", table::NVML)?;
    writeln!(
        page,
        "\n## Refused\n\nThese return `CUDA_ERROR_NOT_SUPPORTED` and log their name once.\n\n| Reason | Calls |\n|---|---|"
    )?;
    for group in table::UNSUPPORTED {
        writeln!(page, "| {} | {} |", group.reason, format_symbols(group.symbols))?;
    }
    Ok(page)
}
