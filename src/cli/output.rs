//! Tables and JSON, in which text from outside stays text.

use std::ffi::OsStr;
use std::fmt::{self, Display};
use std::io::Write;

use serde_json::Value;

use crate::error::{Context, Result};

/// Whether a terminal would act on it, or let it reorder or hide its neighbours.
fn is_active(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}')
        || matches!(c, '\u{2060}'..='\u{2069}' | '\u{feff}')
}

/// One line that a terminal only shows.
pub fn escape(text: &str) -> String {
    text.chars().map(|c| if is_active(c) { c.escape_default().to_string() } else { c.into() }).collect()
}

/// One word for a shell, which a terminal only shows.
pub fn quote(word: &OsStr) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "%+,-./:=@_".contains(c);
    match word.to_str() {
        Some(text) if !text.is_empty() && text.chars().all(is_plain) => text.into(),
        Some(text) if !text.chars().any(is_active) => format!("'{}'", text.replace('\'', r"'\''")),
        _ => {
            let byte = |&b: &u8| if is_plain(b.into()) { char::from(b).into() } else { format!("\\{b:03o}") };
            format!("$'{}'", word.as_encoded_bytes().iter().map(byte).collect::<String>())
        }
    }
}

/// Such as "1.5 MB/s", in powers of 1000.
pub fn amount(value: f64, unit: &str) -> String {
    let power = (0..5).find(|power| value < 999.95 * 1000f64.powi(*power)).unwrap_or(5);
    let number = format!("{:.1}", value / 1000f64.powi(power));
    format!("{} {}{unit}", number.trim_end_matches(".0"), ["", "k", "M", "G", "T", "P"][power as usize])
}

pub fn or_dash(text: &str) -> String {
    if text.is_empty() { "-" } else { text }.into()
}

/// Writes to standard output as it is, with a line end.
pub fn print(text: impl Display) -> Result<()> {
    writeln!(std::io::stdout().lock(), "{text}").context("cannot write the output")
}

/// Writes one escaped line to standard error.
pub fn note(text: impl Display) {
    let _ = writeln!(std::io::stderr().lock(), "softefa: {}", escape(&text.to_string()));
}

/// Writes a value on one line.
pub fn print_json(value: &Value) -> Result<()> {
    // JSON itself escapes only the first 32 control characters.
    let inert = |c| if is_active(c) { format!("\\u{:04x}", c as u32) } else { c.into() };
    print(value.to_string().chars().map(inert).collect::<String>())
}

/// Columns of escaped text. Those that hold only amounts are set to the right.
pub struct Table(Vec<Vec<String>>);

impl Table {
    pub fn new(heading: impl IntoIterator<Item = impl Display>) -> Self {
        let mut table = Self(Vec::new());
        table.row(heading);
        table
    }

    pub fn row(&mut self, cells: impl IntoIterator<Item = impl Display>) {
        self.0.push(cells.into_iter().map(|cell| escape(&cell.to_string())).collect());
    }
}

impl Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let is_amount =
            |cell: &String| cell == "-" || cell.split(' ').next().is_some_and(|n| n.parse::<f64>().is_ok());
        let layout = |column: usize| {
            let cells = self.0.iter().filter_map(move |row| row.get(column));
            let right = cells.clone().skip(1).all(is_amount) && cells.clone().skip(1).any(|cell| cell != "-");
            (cells.map(|cell| cell.chars().count()).max().unwrap_or(0), right)
        };
        let columns: Vec<_> = (0..self.0[0].len()).map(layout).collect();
        let line = |row: &Vec<String>| {
            let cells = row.iter().zip(&columns).map(|(cell, &(width, right))| match right {
                true => format!("{cell:>width$}"),
                false => format!("{cell:width$}"),
            });
            cells.collect::<Vec<_>>().join("  ").trim_end().to_owned()
        };
        f.write_str(&self.0.iter().map(line).collect::<Vec<_>>().join("\n"))
    }
}

#[cfg(test)]
mod tests {
    use super::{Table, amount};

    #[test]
    fn amounts_take_the_prefix_that_fits() {
        let shown = [0.0, 999.0, 999.96, 1540.0, 100e9].map(|value| amount(value, "B"));
        assert_eq!(shown, ["0 B", "999 B", "1 kB", "1.5 kB", "100 GB"]);
    }

    #[test]
    fn a_table_lines_up_and_escapes() {
        let mut table = Table::new(["NAME", "BYTES"]);
        table.row(["\x1b[2J\u{202e}", "7"]);
        table.row(["é\n", "1024"]);
        let lines = ["NAME               BYTES", r"\u{1b}[2J\u{202e}      7", r"é\n                 1024"];
        assert_eq!(table.to_string(), lines.join("\n"));
    }
}
