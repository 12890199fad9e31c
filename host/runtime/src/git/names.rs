//! Validates the ids and ref names that stages supply, and decodes the bytes that git returns.

use super::{GitError, Result};

/// Keeps a stage's text from being read as an option or a revision expression.
pub(crate) fn checked_id(id: &str) -> Result<&str> {
    let is_id = id.len() == 40 && id.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
    if is_id { Ok(id) } else { Err(GitError::InvalidObjectId(id.to_owned())) }
}

pub(super) fn checked_ids(ids: &[String]) -> Result<Vec<&str>> {
    ids.iter().map(|id| checked_id(id)).collect()
}

/// Keeps a stage's text from being read as an option, a pattern or the second side of a refspec.
pub(super) fn checked_ref(name: &str) -> Result<&str> {
    let is_valid = name.starts_with("refs/") && gix_validate::reference::name(name.into()).is_ok();
    if is_valid { Ok(name) } else { Err(GitError::InvalidRefName(name.to_owned())) }
}

/// Decodes a path, name or message for a stage, whose strings are UTF-8. A byte that is not valid
/// UTF-8 is read as Latin-1, as `git commit` reads it, so no character is lost.
pub(super) fn decode_text(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        text.push_str(chunk.valid());
        text.extend(chunk.invalid().iter().copied().map(char::from));
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decode_text_reads_invalid_bytes_as_latin1() {
        assert_eq!(decode_text(b"caf\xe9 \xc3\xa9"), "café é");
    }

    #[test]
    fn checked_ref_rejects_options_patterns_and_refspecs() {
        assert!(checked_ref("refs/heads/größe").is_ok());
        for name in ["--all", "HEAD", "refs/heads/*", "refs/a:refs/b", "refs/a..b", "refs/a.lock"] {
            assert!(checked_ref(name).is_err(), "{name}");
        }
    }
}
