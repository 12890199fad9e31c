//! Turns a pull request's body into text for a commit message.

use pulldown_cmark::{Event, Options, Parser, Tag};

/// Removes the HTML comments that the rendered page hides, which reviewers never saw. Those in code
/// blocks and code spans are visible, and stay.
pub fn remove_html_comments(body: &str) -> String {
    let mut text = String::new();
    let mut copied_length = 0;
    for (event, range) in Parser::new_ext(body, Options::ENABLE_TABLES).into_offset_iter() {
        if !matches!(event, Event::Start(Tag::HtmlBlock) | Event::InlineHtml(_)) {
            continue;
        }
        if let Some(markdown) = body.get(copied_length..range.start) {
            text += markdown;
            text += &remove_comments_from_html(&body[range.clone()]);
            copied_length = range.end;
        }
    }
    text + &body[copied_length..]
}

fn remove_comments_from_html(mut html: &str) -> String {
    let mut text = String::new();
    while let Some(start) = html.find("<!--") {
        // `<!-->` and `<!--->` are complete comments.
        let Some((_, rest)) = html[start + "<!".len()..].split_once("-->") else { break };
        text += &html[..start];
        html = rest;
    }
    text + html
}
