use merge_queue_model::Entry;

/// From `status@time`, with `#version` if it has one. A leading `!` makes it an event.
fn entry(text: &str) -> Entry {
    let (text, version) = text.split_once('#').unwrap_or((text, "0"));
    let (name, at) = text.split_once('@').unwrap();
    Entry {
        r#type: if name.starts_with('!') { "event" } else { "status" }.into(),
        status: name.trim_start_matches('!').into(),
        timestamp_ms: at.parse().unwrap(),
        request_version: version.parse().unwrap(),
        ..Entry::default()
    }
}

#[test]
fn which_entries_replace_the_summary() {
    for (current, arriving, replaces) in [
        ("started@1", "validating@2", true),
        ("started@2", "validating@2", true),
        ("validating@2", "started@1", false),
        ("speculating@1", "!landed@2#4", false),
        ("started@1", "accepted@2", false),
        ("landing@9", "landed@1#4", true),
        ("landed@1#4", "cancelling@9", false),
        ("error@9#3", "landed@1#4", true),
        ("landed@1#4", "error@9#3", false),
        ("landed@1", "speculating@2", true),
        ("landing@1", "cancelling@2", true),
        ("cancelling@2", "landing@3", true),
    ] {
        assert_eq!(
            entry(arriving).replaces(&entry(current)),
            replaces,
            "{arriving} after {current}"
        );
    }
}
