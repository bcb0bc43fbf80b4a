//! Transformers' `strftime_now`, in UTC.

use minijinja::{Error, ErrorKind, State};

/// The variable that holds the request's time, in seconds since 1970.
pub const NOW: &str = "anchorite_now";

const MONTHS: &str =
    "January February March April May June July August September October November December";
/// 1970 began on a Thursday.
const WEEKDAYS: [&str; 7] =
    ["Thursday", "Friday", "Saturday", "Sunday", "Monday", "Tuesday", "Wednesday"];

pub fn strftime_now(state: &State, format: &str) -> Result<String, Error> {
    let now = state.lookup(NOW).and_then(|now| u64::try_from(now).ok()).unwrap_or(0);
    let (year, month, day) = date(now);
    let month_name = MONTHS.split(' ').nth(month).unwrap_or_default();
    let (weekday, hour) = (WEEKDAYS[(now / 86_400 % 7) as usize], now / 3600 % 24);
    let (mut text, mut rest) = (String::new(), format.chars());
    while let Some(c) = rest.next() {
        if c != '%' {
            text.push(c);
            continue;
        }
        let is_bare = rest.as_str().starts_with('-');
        let number = |value: u64| if is_bare { value.to_string() } else { format!("{value:02}") };
        text += &match rest.nth(is_bare.into()) {
            Some('Y') => year.to_string(),
            Some('y') => number(year % 100),
            Some('m') => number(month as u64 + 1),
            Some('B') => month_name.into(),
            Some('b') => month_name[..3].into(),
            Some('d') => number(day),
            Some('e') => format!("{day:2}"),
            Some('A') => weekday.into(),
            Some('a') => weekday[..3].into(),
            Some('H') => number(hour),
            Some('I') => number((hour + 11) % 12 + 1),
            Some('p') => if hour < 12 { "AM" } else { "PM" }.into(),
            Some('M') => number(now / 60 % 60),
            Some('S') => number(now % 60),
            Some('F') => strftime_now(state, "%Y-%m-%d")?,
            Some('T') => strftime_now(state, "%H:%M:%S")?,
            // Python's time has no zone there.
            Some('Z' | 'z') => String::new(),
            Some('%') => "%".into(),
            _ => return Err(Error::new(ErrorKind::InvalidOperation, "unknown strftime directive")),
        };
    }
    Ok(text)
}

/// The year, the month from 0 and the day from 1.
fn date(seconds: u64) -> (u64, usize, u64) {
    const DAYS_IN_400_YEARS: u64 = 146_097;
    let days = seconds / 86_400;
    let (mut year, mut days) = (1970 + days / DAYS_IN_400_YEARS * 400, days % DAYS_IN_400_YEARS);
    loop {
        let leap =
            year.is_multiple_of(4) && (!year.is_multiple_of(100) || year.is_multiple_of(400));
        let lengths = [31, 28 + u64::from(leap), 31, 30, 31, 30, 31, 31, 30, 31, 30, 31];
        for (month, length) in lengths.into_iter().enumerate() {
            if days < length {
                return (year, month, days + 1);
            }
            days -= length;
        }
        year += 1;
    }
}
