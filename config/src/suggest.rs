//! "Did you mean", and lists in words.

/// The known name that `typed` is likeliest to be a slip for.
pub(crate) fn closest<'a>(
    typed: &str,
    known: impl IntoIterator<Item = &'a str>,
) -> Option<&'a str> {
    // No name is this long, and the distance costs the product of the lengths.
    if typed.len() > 128 {
        return None;
    }
    let typed = plain(typed);
    let distance = |name: &str| {
        let name = plain(name);
        let slips = strsim::damerau_levenshtein(&typed, &name);
        let is_part =
            typed.len().min(name.len()) >= 4 && (name.contains(&typed) || typed.starts_with(&name));
        if slips <= typed.len().max(name.len()) / 3 {
            Some(slips)
        } else {
            is_part.then_some(100 + slips)
        }
    };
    known.into_iter().filter_map(|name| Some((distance(name)?, name))).min().map(|(_, name)| name)
}

/// Case and separators are the commonest slips, so they count for nothing.
fn plain(name: &str) -> String {
    name.replace(['_', '-'], "").to_lowercase()
}

/// Names the closest of `known`, or else all of them after `lead`.
pub(crate) fn closest_or_all(typed: &str, known: &[&str], lead: &str) -> String {
    match closest(typed, known.iter().copied()) {
        Some(name) => format!("did you mean `{name}`?"),
        None => format!("{lead} {}", list(known.iter().map(|name| format!("`{name}`")), "and")),
    }
}

/// "a, b or c".
pub(crate) fn list(items: impl IntoIterator<Item = String>, last_joint: &str) -> String {
    let mut items: Vec<_> = items.into_iter().collect();
    let last = items.pop().unwrap_or_default();
    if items.is_empty() { last } else { format!("{} {last_joint} {last}", items.join(", ")) }
}
