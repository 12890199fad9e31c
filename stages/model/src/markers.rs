//! What a URI tells the fake providers to do. The real ones never look.

use percent_encoding::percent_decode_str;

/// The `sq-fake` token of the first URI that has one.
pub fn fake(uris: &[String]) -> Option<&str> {
    uris.iter().find_map(|uri| value(uri, "sq-fake="))
}

/// The paths in `sq-files`, normalized.
pub fn files(uri: &str) -> Vec<String> {
    let listed = value(uri, "sq-files=").unwrap_or_default();
    let listed = percent_decode_str(listed).decode_utf8_lossy();
    let normalize = |path: &str| {
        path.split('/').filter(|part| !matches!(*part, "" | ".")).collect::<Vec<_>>().join("/")
    };
    listed.split(',').map(normalize).filter(|path| !path.is_empty()).collect()
}

fn value<'a>(uri: &'a str, marker: &str) -> Option<&'a str> {
    uri.split_once(marker)?.1.split(['&', '#']).next()
}
