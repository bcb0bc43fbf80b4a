use anyhow::Result;

use crate::say;

/// Prints rows under their headings, in columns as wide as their widest entry.
pub fn print<const N: usize>(
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Result<()> {
    let rows: Vec<_> = [headings.map(String::from)].into_iter().chain(rows).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).fold(0, usize::max)
    });
    for row in rows {
        let cells = row.iter().zip(widths).map(|(text, width)| format!("{text:width$}  "));
        say!("{}", cells.collect::<String>().trim_end());
    }
    Ok(())
}
