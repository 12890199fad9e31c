//! The patterns in a workflow's `branches` and `branches-ignore`. They are not globs: `?` and `+`
//! repeat the preceding character, as in a regular expression.

/// Whether `patterns` select `branch`. The last one that matches decides, and `!` negates.
pub fn selects_branch(patterns: &[&str], branch: &str) -> bool {
    let decide = |pattern: &&str| match pattern.strip_prefix('!') {
        Some(negated) => matches_pattern(negated, branch).then_some(false),
        None => matches_pattern(pattern, branch).then_some(true),
    };
    patterns.iter().rev().find_map(decide).unwrap_or(false)
}

/// One element of a pattern.
enum Atom {
    AnyCharacter,
    AnyButSlash,
    /// Inclusive ranges.
    Class(Vec<(char, char)>),
}

impl Atom {
    fn matches(&self, character: char) -> bool {
        match self {
            Self::AnyCharacter => true,
            Self::AnyButSlash => character != '/',
            Self::Class(ranges) => {
                ranges.iter().any(|(low, high)| (*low..=*high).contains(&character))
            }
        }
    }
}

fn matches_pattern(pattern: &str, branch: &str) -> bool {
    let branch: Vec<char> = branch.chars().collect();
    // Whether the pattern so far matches the first `index` characters of `branch`.
    let mut is_matched = vec![false; branch.len() + 1];
    is_matched[0] = true;
    let mut characters = pattern.chars().peekable();
    while let Some(first) = characters.next() {
        let atom = match first {
            '*' if characters.next_if_eq(&'*').is_some() => Atom::AnyCharacter,
            '*' => Atom::AnyButSlash,
            '[' => {
                let class: Vec<_> = characters.by_ref().take_while(|next| *next != ']').collect();
                Atom::Class(parse_ranges(&class))
            }
            '\\' => Atom::Class(Vec::from_iter(characters.next().map(|next| (next, next)))),
            literal => Atom::Class(vec![(literal, literal)]),
        };
        let quantifier = characters.next_if(|next| matches!(next, '?' | '+'));
        let is_optional = first == '*' || quantifier == Some('?');
        let is_repeated = first == '*' || quantifier == Some('+');
        let mut next = if is_optional { is_matched.clone() } else { vec![false; is_matched.len()] };
        for (index, character) in branch.iter().enumerate() {
            let can_consume = is_matched[index] || is_repeated && next[index];
            next[index + 1] |= can_consume && atom.matches(*character);
        }
        is_matched = next;
    }
    is_matched[branch.len()]
}

fn parse_ranges(mut class: &[char]) -> Vec<(char, char)> {
    let mut ranges = Vec::new();
    loop {
        let (range, rest) = match class {
            [low, '-', high, rest @ ..] => ((*low, *high), rest),
            [single, rest @ ..] => ((*single, *single), rest),
            [] => return ranges,
        };
        ranges.push(range);
        class = rest;
    }
}
