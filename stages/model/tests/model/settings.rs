//! Freezes and lanes, as an operator writes them.

use merge_queue_model::Settings;
use serde_json::{Value, json};

fn settings(json: Value) -> Settings {
    serde_json::from_value(json).unwrap()
}

#[test]
fn a_freeze_is_on_from_its_start_until_its_end_in_its_own_zone() {
    let weekend = json!({ "from": "Fri 16:00", "until": "monday 08:00", "zone": "Europe/Berlin" });
    let nights = json!({ "from": "18:00", "until": "6:30" });
    let once = json!({ "from": "2027-12-24", "until": "2027-12-27 09:00" });
    let ms = |time: &str| time.parse::<jiff::Timestamp>().unwrap().as_millisecond();
    for (freeze, now, until) in [
        (&weekend, "2027-03-26T14:59:59Z", None),
        // The clocks go forward on that Sunday.
        (&weekend, "2027-03-26T15:00:00Z", Some("2027-03-29T06:00:00Z")),
        (&weekend, "2027-03-29T05:59:59Z", Some("2027-03-29T06:00:00Z")),
        (&weekend, "2027-03-29T06:00:00Z", None),
        (&nights, "2027-01-01T12:00:00Z", None),
        (&nights, "2027-01-01T23:00:00Z", Some("2027-01-02T06:30:00Z")),
        (&once, "2027-12-23T23:59:00Z", None),
        (&once, "2027-12-25T00:00:00Z", Some("2027-12-27T09:00:00Z")),
        (&once, "2027-12-27T09:00:00Z", None),
    ] {
        let own = settings(json!({ "freezes": [freeze] }));
        assert_eq!(
            own.frozen(ms(now)).map(|frozen| frozen.until_ms),
            until.map(ms),
            "{freeze} at {now}"
        );
    }
}

#[test]
fn a_mistake_is_named() {
    let freeze =
        |from, until, zone| json!({ "freezes": [{ "from": from, "until": until, "zone": zone }] });
    for (mut own, words) in [
        (freeze("Fri 16:00", "08:00", "UTC"), "write `from` and `until` alike"),
        (freeze("2027-02-02", "2027-02-01", "UTC"), "`until` must come after"),
        (freeze("16:00", "08:00", "Berlin"), "there is no zone"),
        (freeze("Fri 4pm", "08:00", "UTC"), "\"Fri 4pm\" is not a time such as"),
        (json!({ "lanes": "files" }), "`lanes` must be"),
        (json!({ "lanes": { "web": "web/" } }), "`lanes` must be"),
        (json!({ "lanes": { "web": ["web/[a"] } }), "lanes: \"web/[a\""),
        (json!({ "targets": "list" }), "`targets` needs"),
        (json!({ "retries": 6 }), "at most 5"),
    ] {
        own["fake"] = true.into();
        let problems = serde_json::from_value(own)
            .map_or_else(|error| error.to_string(), |own: Settings| own.problems().join("\n"));
        assert!(problems.contains(words), "{words:?} is not in {problems:?}");
    }
}

#[test]
fn changes_overlap_by_their_lanes() {
    let patterns =
        json!({ "web": ["/web/", "*.css"], "api": ["api/**/*.rs"], "docs": ["**/*.md"] });
    let (file, targets) = (json!("file"), json!("targets"));
    // Each change is its paths, and its targets after an @.
    for (lanes, one, other, overlap) in [
        (&patterns, "web/a/b.ts", "site.css", true),
        (&patterns, "web/a.ts", "api/main.rs", false),
        (&patterns, "web/README.md", "api/README.md", true),
        (&patterns, "web/a.ts", "api/site.css", true),
        (&file, "a b", "c", false),
        (&targets, "a @x", "b @y", false),
        (&targets, "a @x", "b @y @x", true),
        (&targets, "a @x", "a @y", true),
        (&targets, "a @x", "b", true),
    ] {
        let lanes = settings(json!({ "lanes": lanes })).lanes;
        let [own, others] = [one, other].map(|change| {
            let (targets, paths): (Vec<_>, Vec<_>) =
                change.split(' ').map(str::to_owned).partition(|part| part.starts_with('@'));
            lanes.footprint(Some(&paths), &targets)
        });
        assert_eq!(own.overlaps(&others), overlap, "{one} and {other}");
    }
}
