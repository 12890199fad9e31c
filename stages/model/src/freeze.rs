//! Times when nothing but a hotfix lands.

use jiff::civil::{DateTime, Time, Weekday};
use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan, ZonedDateTime};
use serde::Deserialize;

#[derive(Clone, Debug, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Freeze {
    #[cfg_attr(feature = "schema", schemars(with = "String"))]
    from: Moment,
    #[cfg_attr(feature = "schema", schemars(with = "String"))]
    until: Moment,
    zone: Option<String>,
    #[serde(default)]
    reason: String,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "String")]
enum Moment {
    Once(DateTime),
    Weekly(Weekday, Time),
    Daily(Time),
}

/// A freeze that is on.
#[derive(Debug, PartialEq)]
pub struct Frozen<'a> {
    pub until_ms: i64,
    /// The same, in the freeze's own zone.
    pub until: ZonedDateTime,
    pub reason: &'a str,
}

impl Freeze {
    pub(crate) fn at(&self, now_ms: i64) -> Option<Frozen<'_>> {
        let now = Timestamp::from_millisecond(now_ms).ok()?.to_zoned_datetime(self.zone().ok()?);
        let until = self.until.next(&now)?;
        // It is on if it ends before it next begins.
        let is_on = self.from.next(&now).is_none_or(|from| until < from);
        is_on.then(|| Frozen {
            until_ms: until.timestamp().as_millisecond(),
            until,
            reason: &self.reason,
        })
    }

    fn zone(&self) -> Result<TimeZone, jiff::Error> {
        self.zone.as_deref().map_or(Ok(TimeZone::UTC), TimeZone::get)
    }

    pub(crate) fn problem(&self) -> Option<String> {
        use Moment::{Daily, Once, Weekly};

        let is_in_order =
            match (self.from, self.until) {
                (Once(from), Once(until)) => from < until,
                (Weekly(day, time), Weekly(last_day, last_time)) => {
                    (day, time) != (last_day, last_time)
                }
                (Daily(from), Daily(until)) => from != until,
                _ => return Some(
                    "write `from` and `until` alike: both with a date, with a weekday or as times"
                        .into(),
                ),
            };
        match (&self.zone, self.zone()) {
            (Some(zone), Err(_)) => {
                Some(format!("there is no zone {zone:?}; use a name such as \"Europe/Berlin\""))
            }
            _ => (!is_in_order).then(|| "`until` must come after `from`".to_owned()),
        }
    }
}

impl Moment {
    /// The first time after `now` that it comes.
    fn next(self, now: &ZonedDateTime) -> Option<ZonedDateTime> {
        let ahead = |local: DateTime| {
            local.to_zoned_datetime(now.time_zone().clone()).ok().filter(|own| own > now)
        };
        let mut days = now.date().series(1.day()).take(8);
        match self {
            Self::Once(local) => ahead(local),
            Self::Weekly(weekday, time) => days
                .filter(|day| day.weekday() == weekday)
                .find_map(|day| ahead(day.to_datetime(time))),
            Self::Daily(time) => days.find_map(|day| ahead(day.to_datetime(time))),
        }
    }
}

impl TryFrom<String> for Moment {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let parse = |format| jiff::fmt::strtime::parse(format, text.trim()).ok();
        let formats = ["%F %H:%M", "%FT%H:%M", "%F", "%a %H:%M", "%A %H:%M", "%H:%M"];
        let moment = formats.into_iter().find_map(parse).and_then(|parts| {
            let time =
                if parts.hour().is_some() { parts.to_time().ok()? } else { Time::midnight() };
            Some(match parts.weekday() {
                _ if parts.year().is_some() => Self::Once(parts.to_date().ok()?.to_datetime(time)),
                Some(weekday) => Self::Weekly(weekday, time),
                None => Self::Daily(time),
            })
        });
        moment.ok_or_else(|| {
            format!(
                "{text:?} is not a time such as \"2027-12-24 12:00\", \"Fri 16:00\" or \"18:00\""
            )
        })
    }
}
