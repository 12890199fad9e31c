//! Output. Branch names, reasons and build logs are other people's text, so none of their control
//! characters reach the terminal.

use std::io::{IsTerminal, Write};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Result, ensure};
use clap::Args;
use console::{Alignment, measure_text_width, pad_str};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

/// Text for one line.
pub fn line(text: &str) -> String {
    lines(text).split_whitespace().collect::<Vec<_>>().join(" ")
}

/// Text that keeps its lines and tabs.
pub fn lines(text: &str) -> String {
    let is_shown = |c: &char| !is_hazard(*c) || matches!(c, '\n' | '\t');
    console::strip_ansi_codes(text).chars().filter(is_shown).collect()
}

/// It drives a terminal, or makes text read in another order than it has.
fn is_hazard(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// JSON with the same meaning. Its own rules leave some control characters as they are.
pub fn safe_json(json: &str) -> String {
    let mut safe = String::with_capacity(json.len());
    for c in json.chars() {
        match is_hazard(c) && !c.is_ascii_whitespace() {
            true => safe += &format!("\\u{:04x}", u32::from(c)),
            false => safe.push(c),
        }
    }
    safe
}

/// Laid out, if it is JSON at all.
pub fn pretty(json: &str) -> String {
    json.parse()
        .map_or_else(|_| lines(json), |value: serde_json::Value| safe_json(&format!("{value:#}")))
}

/// Text for one cell of a table.
pub fn brief(text: &str, width: usize) -> String {
    console::truncate_str(&line(text), width, "…").into_owned()
}

/// Names, each with its value, but for the empty ones.
pub fn fields<'a>(pairs: impl IntoIterator<Item = (&'a str, String)>) -> String {
    let pairs: Vec<_> = pairs.into_iter().filter(|(_, value)| !value.is_empty()).collect();
    let width = pairs.iter().map(|(name, _)| name.len() + 1).fold(10, usize::max);
    let rows = pairs.iter().map(|(name, value)| format!("{name:width$}{}", indented(value, width)));
    rows.collect::<Vec<_>>().join("\n")
}

/// To standard error, so that it stays out of a pipe.
pub fn remark(text: &str) {
    writeln!(std::io::stderr(), "{}", lines(text)).ok();
}

pub fn counted(count: i64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub fn indented(text: &str, indent: usize) -> String {
    lines(text).trim_end().replace('\n', &format!("\n{:indent$}", ""))
}

/// Unlike `println!`, this does not panic when the reader has gone.
pub fn print(text: &str) -> Result<()> {
    Ok(writeln!(std::io::stdout(), "{text}")?)
}

pub fn report(as_json: bool, value: &impl Serialize, text: impl FnOnce() -> String) -> Result<()> {
    print(&if as_json { safe_json(&serde_json::to_string_pretty(value)?) } else { text() })
}

/// Lines up cells that are already safe to show.
pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let header = header.map(|title| console::style(title).dim().to_string());
    let rows: Vec<_> = [header].into_iter().chain(rows).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| measure_text_width(&row[column])).max().unwrap_or(0)
    });
    let render = |row: &[String; N]| {
        let cells =
            row.iter().zip(widths).map(|(cell, width)| pad_str(cell, width, Alignment::Left, None));
        cells.collect::<Vec<_>>().join("  ").trim_end().to_owned()
    };
    rows.iter().map(render).collect::<Vec<_>>().join("\n")
}

pub fn now_ms() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as i64
}

/// In its two largest units.
pub fn elapsed(since_ms: i64, until_ms: i64) -> String {
    let seconds = until_ms.saturating_sub(since_ms).max(0).unsigned_abs() / 1000;
    let full = humantime::format_duration(Duration::from_secs(seconds)).to_string();
    full.split(' ').take(2).collect::<Vec<_>>().join(" ")
}

pub fn time(at_ms: i64) -> String {
    // The formatter ends with the year 9999.
    let since_epoch = Duration::from_millis(at_ms.clamp(0, 253_402_300_799_000).unsigned_abs());
    humantime::format_rfc3339_millis(UNIX_EPOCH + since_epoch).to_string()
}

#[derive(Args)]
pub struct Consent {
    /// Do not ask first.
    #[arg(long, short)]
    yes: bool,
}

/// The command was typed in a way that cannot work.
#[derive(Debug)]
pub struct Misuse(pub String);

impl Consent {
    /// Takes a sentence in the imperative.
    pub fn ask(&self, action: &str) -> Result<()> {
        if self.yes {
            return Ok(());
        }
        let (action, mut answer) = (line(action), String::new());
        ensure!(
            std::io::stdin().is_terminal(),
            Misuse(format!("{action}? There is no terminal to ask at; pass --yes"))
        );
        write!(std::io::stderr(), "{action}? [y/N] ")?;
        std::io::stdin().read_line(&mut answer)?;
        ensure!(["y", "yes"].contains(&&*answer.trim().to_lowercase()), "nothing was changed");
        Ok(())
    }
}

impl std::fmt::Display for Misuse {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

/// Shown on standard error if that is a terminal, until it is dropped.
pub struct Progress(ProgressBar);

impl Progress {
    pub fn bar(doing: &'static str, total: u64) -> Self {
        Self::of(
            ProgressBar::new(total),
            doing,
            "{msg} {wide_bar} {human_pos} of {human_len}, {eta} left",
        )
    }

    pub fn spinner(doing: &'static str) -> Self {
        Self::of(ProgressBar::new_spinner(), doing, "{spinner} {msg}, {elapsed}")
    }

    pub fn add(&self, count: u64) {
        self.0.inc(count);
    }

    fn of(bar: ProgressBar, doing: &'static str, template: &str) -> Self {
        ProgressStyle::with_template(template).into_iter().for_each(|style| bar.set_style(style));
        bar.set_message(doing);
        bar.enable_steady_tick(Duration::from_millis(100));
        Self(bar)
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.0.finish_and_clear();
    }
}
