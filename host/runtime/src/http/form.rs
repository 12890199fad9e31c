//! Puts a token in a URL-encoded request body.

use http::HeaderMap;
use http::header::CONTENT_TYPE;
use reqwest::Url;

const FORM_MEDIA_TYPE: &str = "application/x-www-form-urlencoded";

/// Returns `body` with `value` in its first empty field `name`. Returns `None` if `headers` do not
/// declare a form, or `body` has no such field.
pub(super) fn fill_field(
    headers: &HeaderMap,
    body: &[u8],
    name: &str,
    value: &str,
) -> Option<Vec<u8>> {
    let media_type = headers.get(CONTENT_TYPE)?.to_str().ok()?.split(';').next()?;
    if !media_type.trim().eq_ignore_ascii_case(FORM_MEDIA_TYPE) {
        return None;
    }
    let empty_field = encode_field(name, "")?;
    let filled_field = encode_field(name, value)?;
    let mut fields: Vec<&[u8]> = body.split(|byte| *byte == b'&').collect();
    let index = fields.iter().position(|field| *field == empty_field.as_bytes())?;
    fields[index] = filled_field.as_bytes();
    Some(fields.join(&b'&'))
}

/// A form body has the same encoding as a query.
fn encode_field(name: &str, value: &str) -> Option<String> {
    let url = Url::parse_with_params("form:", [(name, value)]).ok()?;
    url.query().map(str::to_owned)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fill_field_changes_only_an_empty_field_of_a_form() {
        let with_charset = "Application/X-WWW-Form-Urlencoded; charset=utf-8";
        for (content_type, body, expected) in [
            (FORM_MEDIA_TYPE, "a=%FF&api.token=&b=1", Some("a=%FF&api.token=x%26y&b=1")),
            (with_charset, "api.token=", Some("api.token=x%26y")),
            (FORM_MEDIA_TYPE, "api.token=given", None),
            (FORM_MEDIA_TYPE, "note=api.token=&other.api.token=", None),
            (FORM_MEDIA_TYPE, "", None),
            ("text/plain", "api.token=", None),
        ] {
            let headers = HeaderMap::from_iter([(CONTENT_TYPE, content_type.parse().unwrap())]);
            let filled = fill_field(&headers, body.as_bytes(), "api.token", "x&y");
            assert_eq!(filled.as_deref(), expected.map(str::as_bytes), "{body}");
        }
    }
}
