//! The `rabbitmqctl` commands that the preflight prints.

use damper_policy::Failed;

use super::probes::{Need, Right};
use crate::commands::terminal::{say, shell_word, table};
use crate::stored::Names;

/// `rabbitmqctl set_permissions` replaces a user's patterns, and AMQP cannot read them. This reads them in the
/// broker and adds to each. An empty pattern grants nothing, but as an alternative it would grant everything.
/// The arguments are the user, the vhost, and what to add for configure, write and read.
const ADD_PERMISSIONS: &str = "\
[P] = rabbit_auth_backend_internal:list_user_vhost_permissions(_1, _2), \
Add = fun(K, New) -> iolist_to_binary(lists:join($|, [X || X <- [proplists:get_value(K, P), New], X /= <<>>])) end, \
rabbit_auth_backend_internal:set_permissions(_1, _2, Add(configure, _3), Add(write, _4), Add(read, _5), <<\"rmq-cli\">>).";

/// A policy cannot be empty. This says what damper's queues say of themselves.
const HARMLESS_DEFINITION: &str = r#"{"overflow":"reject-publish"}"#;
const POLICY_PRIORITY: u32 = 1_000_000;

pub fn print_permissions(user: &str, vhost: &str, missing: &[&Need]) {
    let patterns = Right::ALL
        .map(|right| pattern(missing.iter().filter(|need| need.right == right).map(|need| need.name.as_str())));
    let [configure, write, read] = patterns.each_ref().map(|pattern| shell_word(pattern));
    let [program, user, vhost] = [ADD_PERMISSIONS, user, vhost].map(shell_word);
    say("");
    say("To grant what is missing, run this. It adds to the user's patterns, and takes nothing away:");
    say(format!("  rabbitmqctl eval -- {program} {user} {vhost} {configure} {write} {read}"));
    say("");
    say("If permissions are kept elsewhere, such as in a definitions file, add these there.");
    say("Join each to the present pattern with a |, or use it alone if that is empty:");
    let rows = Right::ALL.into_iter().zip(patterns).filter(|(_, pattern)| !pattern.is_empty());
    table(rows.map(|(right, pattern)| [format!("  {}", right.name()), pattern]));
}

pub fn print_policy(vhost: &str, names: &Names, failed: &Failed) {
    // A failed queue with a fixed name is likely the team's own, with a policy that they chose.
    let is_dampers = failed.queue.contains("{queue}") || names.wait.is_empty();
    let exempt = [&names.exchange, &names.wait, &names.pause].into_iter().chain(is_dampers.then_some(&names.failed));
    let pattern = shell_word(&pattern(exempt.map(String::as_str).filter(|name| !name.is_empty())));
    let (vhost, name, definition) = (shell_word(vhost), shell_word(&names.exchange), shell_word(HARMLESS_DEFINITION));
    say("");
    say("A policy that matches damper's queues applies to them, and its TTL or length limit can delete messages.");
    say("AMQP cannot see policies. If you have any, run this to exempt damper's queues and exchanges:");
    say(format!(
        "  rabbitmqctl set_policy --vhost={vhost} --apply-to all --priority {POLICY_PRIORITY} -- {name} {pattern} {definition}"
    ));
}

/// Matches exactly these names. Empty if there are none.
fn pattern<'a>(names: impl Iterator<Item = &'a str>) -> String {
    let literal = |name: &str| -> String {
        let escape = |byte: u8| match byte {
            b'.' => r"\.".to_owned(),
            _ if byte.is_ascii_alphanumeric() || b"-_".contains(&byte) => char::from(byte).to_string(),
            _ => format!(r"\x{byte:02x}"),
        };
        name.bytes().map(escape).collect()
    };
    let names: Vec<_> = names.map(literal).collect();
    if names.is_empty() { String::new() } else { format!("^({})$", names.join("|")) }
}
