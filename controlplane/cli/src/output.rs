//! Writes a command's result to standard output, as text or as JSON.

use std::io::Write;

use comfy_table::{Table, presets};

#[derive(Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Format {
    #[default]
    Table,
    Json,
}

/// Prints results in the format that `--output` chose.
#[derive(Clone, Copy)]
pub(crate) struct Output(pub(crate) Format);

impl Output {
    /// Prints either `json` or `text`. JSON takes one line, so that a stream of results can be read line by
    /// line.
    pub(crate) fn print(
        self,
        json: serde_json::Value,
        text: impl AsRef<str>,
    ) -> anyhow::Result<()> {
        let mut stdout = std::io::stdout().lock();
        match self.0 {
            Format::Json => writeln!(stdout, "{json}")?,
            Format::Table => writeln!(stdout, "{}", text.as_ref())?,
        }
        Ok(stdout.flush()?)
    }
}

pub(crate) fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header).add_rows(rows);
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}
