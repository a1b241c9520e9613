//! Human-readable output. Unlike `println!`, these functions return an error on a closed pipe.

use std::io::{self, Write};

pub fn print_line(text: impl std::fmt::Display) -> io::Result<()> {
    writeln!(io::stdout(), "{text}")
}

/// Prints aligned columns. Cells may contain upstream text, so control characters are replaced.
pub fn print_table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> io::Result<()> {
    let sanitize_row = |row: [String; N]| row.map(|cell| cell.replace(char::is_control, " "));
    let rows: Vec<_> =
        [header.map(String::from)].into_iter().chain(rows.into_iter().map(sanitize_row)).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0)
    });
    for row in rows {
        let cells: Vec<_> =
            row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        print_line(cells.join("  ").trim_end())?;
    }
    Ok(())
}

pub fn format_count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Formats 9727 as "9,727".
pub fn format_thousands(number: usize) -> String {
    if number < 1000 {
        number.to_string()
    } else {
        format!("{},{:03}", format_thousands(number / 1000), number % 1000)
    }
}

/// Formats `timestamp_ms` in UTC, truncated to seconds.
pub fn format_timestamp(timestamp_ms: i64) -> String {
    gateway_base::time::format_rfc3339(timestamp_ms / 1000 * 1000)
}
