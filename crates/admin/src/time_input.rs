//! Parses the durations and timestamps that users enter.

use gateway_base::time::get_unix_time_ms;
use jiff::{Span, SpanRelativeTo, Timestamp};

#[derive(Debug, thiserror::Error)]
pub enum TimeInputError {
    #[error("write a length of time, such as 90d, 12h or 30m")]
    InvalidDuration,
    #[error("write 2027-01-05, 2027-01-05T09:00:00Z, or how long ago, such as 12h")]
    InvalidTimestamp,
}

/// Accepts a positive duration, such as "90d", "12h" or "1h 30m".
pub fn parse_duration_ms(text: &str) -> Result<i64, TimeInputError> {
    match text
        .parse::<Span>()
        .and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()))
    {
        Ok(duration) if duration.is_positive() => Ok(duration.as_millis() as i64),
        _ => Err(TimeInputError::InvalidDuration),
    }
}

/// Accepts a timestamp, a date in UTC, or a duration before now.
pub fn parse_timestamp_ms(text: &str) -> Result<i64, TimeInputError> {
    if let Ok(timestamp) = text.parse::<Timestamp>().or_else(|_| format!("{text}T00:00Z").parse()) {
        return Ok(timestamp.as_millisecond());
    }
    let age_ms = parse_duration_ms(text).map_err(|_| TimeInputError::InvalidTimestamp)?;
    Ok(get_unix_time_ms() - age_ms)
}
