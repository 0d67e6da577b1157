//! `failed purge`: says what it will delete, and asks.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use damper_host::terminal::say;

use super::summary;
use crate::actions::error::Result;
use crate::actions::failed::filter::Filter;
use crate::actions::failed::purge;
use crate::actions::failed::queue::FailedQueue;
use crate::actions::text::{messages, shell_word};
use crate::commands::question::ask;

pub fn run((failed, filter): (FailedQueue, Filter), yes: bool, dry_run: bool, save: Option<PathBuf>) -> Result {
    let save = save.filter(|_| !dry_run);
    let file = save.as_deref().map(create).transpose()?;
    let outcome = ask_and_purge(&failed, &filter, yes, dry_run, file.as_ref());
    match save {
        Some(path) if fs::metadata(&path).is_ok_and(|it| it.len() == 0) => drop(fs::remove_file(path)),
        Some(path) => {
            let file = shell_word(&path.to_string_lossy());
            say(format!("To bring them back: damper failed import {} < {file}", way_back(&failed)));
        }
        None => {}
    }
    outcome
}

/// Under the holder's own name, each message keeps its owner.
fn way_back(failed: &FailedQueue) -> String {
    let queue = shell_word(&failed.job.queue);
    let holder = shell_word(&failed.names.failed);
    match failed.whole {
        true => format!("{holder} --failed-queue {holder}"),
        false if holder == format!("{queue}.failed") => queue,
        false => format!("{queue} --failed-queue {holder}"),
    }
}

/// An earlier file may be the only copy of what an earlier purge deleted.
fn create(path: &Path) -> Result<File> {
    if path == Path::new("-") {
        return Err("--save takes a file, since only a file can be known to be on disk; nothing was deleted".to_owned());
    }
    let file = File::options().append(true).create_new(true).mode(0o600).open(path);
    file.map_err(|error| format!("cannot create {}: {error}; name a new file. Nothing was deleted.", path.display()))
}

fn ask_and_purge(failed: &FailedQueue, filter: &Filter, yes: bool, dry_run: bool, save: Option<&File>) -> Result {
    let (described, found) = purge::describe(failed, filter)?;
    let count = found.count;
    summary::print(if dry_run { "Would delete " } else { "This will delete " }, failed, found);
    if count == 0 || dry_run {
        return Ok(());
    }
    if !yes && !ask(&format!("Delete {} for good?", messages(count)), &failed.job.caller)? {
        return Err("nothing was deleted; answer yes, or add --yes".to_owned());
    }
    let (deleted, outcome) = purge::purge(failed, &described, save);
    say(format!("Deleted {}{}.", if outcome.is_ok() { "" } else { "up to " }, messages(deleted)));
    outcome
}
