//! Moves the fixture's timestamps, so that retention, expiry and delays do not depend on today's date.

const DAY_MS: i64 = 86_400_000;

/// A released message offset is its time in microseconds, times 256, plus the host's index.
const OFFSETS_PER_MS: i64 = 256_000;

/// Maps the time `from_ms` to `to_ms`.
pub struct TimeShift {
    pub from_ms: i64,
    pub to_ms: i64,
}

impl TimeShift {
    /// Shifts each decimal number in `text` that encodes a time from 1 day before `from_ms` to 100
    /// days after it.
    pub fn apply(&self, text: &str) -> String {
        let mut shifted = String::with_capacity(text.len());
        for segment in text.split_inclusive(|c: char| !c.is_ascii_alphanumeric()) {
            let token = segment.trim_end_matches(|c: char| !c.is_ascii_alphanumeric());
            match token.parse().ok().and_then(|number| self.shift_number(number)) {
                Some(number) => shifted += &format!("{number:0width$}", width = token.len()),
                None => shifted += token,
            }
            shifted += &segment[token.len()..];
        }
        shifted
    }

    fn shift_number(&self, number: i64) -> Option<i64> {
        let range_ms = self.from_ms - DAY_MS..self.from_ms + 100 * DAY_MS;
        let delta_ms = self.to_ms - self.from_ms;
        if range_ms.contains(&number) {
            Some(number + delta_ms)
        } else if range_ms.contains(&(number / OFFSETS_PER_MS)) {
            Some(number + delta_ms * OFFSETS_PER_MS)
        } else if range_ms.contains(&(i64::MAX - number)) {
            // Keys under `received/` sort in descending time.
            Some(number - delta_ms)
        } else {
            None
        }
    }
}

#[test]
fn shift_changes_each_time_encoding_and_no_other_number() {
    let shift = TimeShift { from_ms: 1_800_000_000_000, to_ms: 1_800_000_000_005 };
    assert_eq!(
        shift.apply("(1800000000001, 460800000000000003) 'received/9223370236854775807/8:'"),
        "(1800000000006, 460800000001280003) 'received/9223370236854775802/8:'"
    );
    let unchanged = "000000000007 a1800000000001 1700000000 +0100 é";
    assert_eq!(shift.apply(unchanged), unchanged);
}
