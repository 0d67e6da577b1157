//! An exception's text without what differs from one message to the next, so that equal causes group.

/// More would not fit in a table.
const MAX_CHARS: usize = 200;
/// Masking shortens a line, so more is read than is shown.
const MAX_READ_CHARS: usize = 5 * MAX_CHARS;
const MASK: &str = "#";

/// Its first line, with each number and id as `#`.
pub fn masked(text: &str) -> String {
    let first_line = text.lines().find(|line| !line.trim().is_empty()).unwrap_or("");
    let line: String = first_line.chars().take(MAX_READ_CHARS).collect();
    let is_in_word = |it: char| it.is_alphanumeric() || "-_@".contains(it);
    let mut masked = String::new();
    for piece in line.trim().split_inclusive(|it| !is_in_word(it)) {
        let word = piece.trim_end_matches(|it| !is_in_word(it));
        if !varies(word) {
            masked.push_str(piece);
            continue;
        }
        // An amount, a time or an address has several numbers, and gets one mask for them all.
        let before_separator = masked.strip_suffix(['.', ',', ':', '/', ' ', '+']);
        if let Some(before_mask) = before_separator.and_then(|rest| rest.strip_suffix(MASK)) {
            masked.truncate(before_mask.len());
        }
        masked.extend([MASK, &piece[word.len()..]]);
    }
    masked.chars().take(MAX_CHARS).collect()
}

/// Whether a word is likely to differ from one message to the next. Names such as `Int32` and `Http2Exception` do not.
fn varies(word: &str) -> bool {
    let digits = word.chars().filter(char::is_ascii_digit).count();
    let is_hex = word.len() >= 8 && word.chars().all(|it| it.is_ascii_hexdigit() || it == '-');
    let is_name = digits <= 2
        && word.starts_with(char::is_uppercase)
        && word.chars().all(char::is_alphanumeric)
        && word.contains(char::is_lowercase);
    is_hex || word.contains('@') || (digits > 0 && !is_name)
}

#[cfg(test)]
mod tests {
    use super::masked;

    #[test]
    fn numbers_and_ids_are_masked_and_names_are_not() {
        let cases = [
            ("Timeout after 3000 ms for order ord-17\n  at Pay()", "Timeout after # ms for order #"),
            ("no user 0f8fad5b-d9cb-469f-a165-70867728950e (abcdefab)", "no user # (#)"),
            ("2026-01-15 08:00:00: '1,5' is no Int32 at 10.0.0.7:5432", "#: '#' is no Int32 at #"),
            ("System.Http2Exception: A7 of ann@example.org", "System.Http2Exception: # of #.org"),
        ];
        assert_eq!(cases.map(|(text, _)| masked(text)), cases.map(|(_, expected)| expected));
    }
}
