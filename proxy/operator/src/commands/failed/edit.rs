//! `failed edit`: takes the change from flags, a file or an editor, shows it, and asks.

use std::fs;
use std::io::{self, Read};
use std::path::Path;
use std::process::Command;

use damper_host::terminal::{note, say};
use tempfile::TempPath;

use super::args::Change;
use super::summary::note_protocol;
use crate::actions::error::Result;
use crate::actions::failed::edit::Edit;
use crate::actions::failed::filter::Filter;
use crate::actions::failed::queue::FailedQueue;
use crate::actions::message::body::MAX_UNPACKED_BYTES;
use crate::commands::question::ask;

const PREVIEW_BYTES: usize = 2000;

pub fn run((failed, filter): (FailedQueue, Filter), change: Change) -> Result {
    let body = change.body.as_deref().map(|path| read_body(path, change.yes)).transpose()?;
    let mut edit = Edit::find(&failed, &filter)?;
    let mut draft = None;
    let outcome = mend(&mut edit, &change, body, &mut draft).and_then(|()| {
        describe(&edit);
        note_protocol(&failed);
        let has_change = edit.changes_body() || !edit.changed_headers().is_empty();
        if has_change && !change.yes && !ask("Replace the message?", &failed.job.caller)? {
            return Err("nothing was changed; answer yes, or add --yes".to_owned());
        }
        edit.apply(&failed, &filter.to_string())
    });
    match (outcome, draft) {
        (Ok(()), _) => {
            say(format!("The mended message is now the last in '{}'. A replay sends it.", failed.names.failed))
        }
        (Err(problem), None) => return Err(problem),
        (Err(problem), Some(draft)) => {
            let path = draft.keep().map_err(|_| problem.clone())?;
            return Err(format!("{problem}\nWhat you typed is kept in {}", path.display()));
        }
    }
    Ok(())
}

fn read_body(path: &Path, yes: bool) -> Result<Vec<u8>> {
    let unreadable = |error| format!("cannot read {}: {error}", path.display());
    if path != Path::new("-") {
        return fs::read(path).map_err(unreadable);
    }
    if !yes {
        return Err("with --body -, standard input cannot answer the question too; add --yes".to_owned());
    }
    let mut body = Vec::new();
    io::stdin().read_to_end(&mut body).map_err(unreadable)?;
    Ok(body)
}

/// `draft` gets the editor's file, if that was changed.
fn mend(edit: &mut Edit, change: &Change, mut body: Option<Vec<u8>>, draft: &mut Option<TempPath>) -> Result {
    change.remove_header.iter().try_for_each(|key| edit.remove_header(key))?;
    change.set_header.iter().try_for_each(|(key, text)| edit.set_header(key, text))?;
    if change.edit_headers {
        edit.set_headers_from_json(&in_editor(&edit.headers_as_json(), draft)?)?;
    } else if body.is_none() && change.set_header.is_empty() && change.remove_header.is_empty() {
        edit.require_editable_body()?;
        let old = edit.body();
        let text = String::from_utf8(old.bytes).ok().filter(|_| !old.is_cut).ok_or(format!(
            "the body is not UTF-8 text of at most {} MiB, so give the new one with --body FILE",
            MAX_UNPACKED_BYTES >> 20
        ))?;
        body = Some(in_editor(&text, draft)?.into_bytes());
    }
    let Some(body) = body else { return Ok(()) };
    if body.trim_ascii().is_empty() && !edit.body().bytes.trim_ascii().is_empty() {
        return Err("the new body is empty, so nothing was changed; to delete the message, use purge".to_owned());
    }
    if let Some(warning) = edit.set_body(&body)? {
        note(format!("warning: {warning}"));
    }
    Ok(())
}

fn in_editor(text: &str, draft: &mut Option<TempPath>) -> Result<String> {
    let set = |name| std::env::var(name).ok().filter(|value| !value.trim().is_empty());
    let editor =
        set("EDITOR").or_else(|| set("VISUAL")).ok_or("set EDITOR, or give the change with --body or --set-header")?;
    let path =
        write_for_editor(text).map_err(|error| format!("cannot write a file for the editor ({error}); set TMPDIR"))?;
    // Through a shell, as git does, so that the variable may hold arguments.
    let status = Command::new("sh").args(["-c", &format!("{editor} \"$1\""), "sh"]).arg(&path).status();
    let saved = fs::read_to_string(&path).map(|saved| without_editors_habits(saved, text));
    *draft = (saved.as_deref().ok() != Some(text)).then_some(path);
    match status {
        Ok(status) if status.success() => {
            saved.map_err(|error| format!("cannot read what was saved ({error}); save it as UTF-8"))
        }
        Ok(status) => Err(format!("the editor ended with {status}, so nothing was changed")),
        Err(error) => Err(format!("cannot start the editor: {error}")),
    }
}

/// Its ending lets the editor highlight JSON.
fn write_for_editor(text: &str) -> io::Result<TempPath> {
    let suffix = if text.trim_start().starts_with(['{', '[']) { ".json" } else { ".txt" };
    let path = tempfile::Builder::new().prefix("damper-edit-").suffix(suffix).tempfile()?.into_temp_path();
    fs::write(&path, text)?;
    Ok(path)
}

fn without_editors_habits(mut saved: String, original: &str) -> String {
    if !original.contains('\r') {
        saved = saved.replace("\r\n", "\n");
    }
    if !original.ends_with('\n') && saved.ends_with('\n') {
        saved.pop();
    }
    saved
}

fn describe(edit: &Edit) {
    let headers = edit.changed_headers();
    if !headers.is_empty() {
        say(format!("Headers that change: {}", headers.join(", ")));
    }
    if edit.changes_body() {
        for (label, body) in [("Old", edit.original().unpacked_body().bytes), ("New", edit.body().bytes)] {
            let start = String::from_utf8_lossy(&body[..body.len().min(PREVIEW_BYTES)]);
            say(format!(
                "{label} body, {} bytes: {start}{}",
                body.len(),
                if body.len() > PREVIEW_BYTES { "…" } else { "" }
            ));
        }
    }
}
