//! Rows for a person, or for a spreadsheet.

use anchorite_protocol::usage::Totals;
use anyhow::Result;

use crate::say;

/// The headings of [`counts`].
pub const COUNTS: [&str; 4] = ["REQUESTS", "PROMPT", "OF WHICH CACHED", "COMPLETION"];

pub fn counts(totals: &Totals) -> [String; 4] {
    let Totals { requests, prompt_tokens, cached_tokens, completion_tokens } = totals;
    [requests, prompt_tokens, cached_tokens, completion_tokens].map(u64::to_string)
}

pub fn print<const N: usize>(
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Result<()> {
    say!("{}", text(&headings, rows.into_iter().map(Vec::from)).trim_end());
    Ok(())
}

/// Rows under their headings, in columns as wide as their widest entry.
pub fn text(headings: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    let rows: Vec<Vec<_>> =
        [headings.iter().map(|&it| it.into()).collect()].into_iter().chain(rows).collect();
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).fold(0, usize::max);
    let widths: Vec<_> = (0..headings.len()).map(width).collect();
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths).map(|(text, width)| format!("{text:width$}  "));
        format!("{}\n", cells.collect::<String>().trim_end())
    };
    rows.iter().map(line).collect()
}

/// Each row is some names, and the totals for them.
pub fn csv<const N: usize>(
    headings: [&str; N],
    rows: impl Iterator<Item = ([String; N], Totals)>,
) -> Result<String> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(headings.iter().chain(&[
        "requests",
        "prompt_tokens",
        "cached_tokens",
        "completion_tokens",
    ]))?;
    for (names, totals) in rows {
        writer.write_record(names.map(as_text).into_iter().chain(counts(&totals)))?;
    }
    Ok(String::from_utf8(writer.into_inner()?)?)
}

/// A spreadsheet would run a name that starts like a formula, and a terminal obey a control character.
fn as_text(name: String) -> String {
    let shown = |c: char| if c.is_control() { c.escape_debug().to_string() } else { c.into() };
    let mark = if name.trim_start().starts_with(['=', '+', '-', '@']) { "'" } else { "" };
    format!("{mark}{}", name.chars().map(shown).collect::<String>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_stays_text_in_a_spreadsheet() {
        let rows =
            ["=1+1", " @x", "a,\"b\"", "c\n\x1b", "Zoë"].map(|it| ([it.into()], Totals::default()));
        let text = csv(["user"], rows.into_iter()).unwrap().replace(",0,0,0,0", "");
        let expected = ["'=1+1", "' @x", "\"a,\"\"b\"\"\"", "c\\n\\u{1b}", "Zoë"];
        assert_eq!(text.lines().skip(1).collect::<Vec<_>>(), expected);
    }
}
