//! Messages for the person at the terminal.

/// Leaves out a cause that the message before it already quotes.
pub fn one_line(error: &anyhow::Error) -> String {
    let causes = error.chain().map(|cause| cause.to_string().replace(char::is_control, " "));
    causes
        .reduce(|line, cause| if line.contains(&cause) { line } else { format!("{line}: {cause}") })
        .unwrap_or_default()
}

/// Writes a line to standard error. Unlike `eprintln!`, it survives a closed pipe.
#[macro_export]
macro_rules! note {
    ($($text:tt)*) => {{
        use std::io::Write as _;
        let _ = writeln!(std::io::stderr(), $($text)*);
    }};
}
