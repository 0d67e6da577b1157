//! The known word that a mistyped one is nearest to.

/// How many slips of the finger lie between the two, if few enough for one to be a typo of the other.
fn slips(written: &str, known: &str) -> Option<usize> {
    let plain = |name: &str| name.to_ascii_lowercase().replace(['_', '-', '.'], "");
    let known = plain(known);
    Some(strsim::osa_distance(&plain(written), &known)).filter(|slips| *slips <= if known.len() > 5 { 2 } else { 1 })
}

pub fn nearest<'a>(written: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    known.into_iter().filter_map(|name| Some((slips(written, name)?, name))).min().map(|(_, name)| name)
}
