//! The queues that a message reaches from an exchange, by way of other exchanges too.

use std::collections::{BTreeMap, BTreeSet};

use damper_broker::queue::Policies;
use serde::Deserialize;

use super::listing::Exchange;
use crate::actions::error::Result;

/// Each costs a call to the API. The bindings of any more are unknown.
const MAX_EXCHANGES: usize = 200;

#[derive(Deserialize)]
pub struct Binding {
    destination: String,
    destination_type: String,
    routing_key: String,
}

/// Where a message goes.
#[derive(Default)]
pub struct Reach {
    /// Those that it reaches, or with a doubt those that it may.
    pub queues: BTreeSet<String>,
    /// Why it may go to other queues than those, or not to all of them.
    pub doubt: Option<String>,
}

/// Asks the API for the bindings that lead out of an exchange.
type ReadBindings = Box<dyn Fn(&str) -> Result<Vec<Binding>> + Send>;

/// One vhost's exchanges. Their bindings are read when they are first needed.
pub struct Routing {
    exchanges: Result<BTreeMap<String, Exchange>>,
    policies: Result<Policies>,
    /// By their source.
    bindings: BTreeMap<String, Result<Vec<Binding>>>,
    read_bindings: ReadBindings,
}

impl Routing {
    pub(super) fn new(
        exchanges: Result<Vec<Exchange>>,
        policies: Result<Policies>,
        read_bindings: ReadBindings,
    ) -> Self {
        let exchanges = exchanges.map(|all| all.into_iter().map(|it| (it.name.clone(), it)).collect());
        Self { exchanges, policies, bindings: BTreeMap::new(), read_bindings }
    }

    /// Why the bindings of an exchange that was met could not be read.
    pub fn problem(&self) -> Option<&String> {
        self.bindings.values().find_map(|bindings| bindings.as_ref().err())
    }

    /// `keys` are the message's routing keys. With none, this gives all that some key would reach. As the broker does, it
    /// visits each exchange once, so a cycle ends.
    pub fn follow(&mut self, start: &str, keys: &[&str]) -> Reach {
        let mut reach = Reach::default();
        let mut to_visit = vec![start.to_owned()];
        let mut visited = BTreeSet::new();
        while let Some(exchange) = to_visit.pop() {
            if !visited.insert(exchange.clone()) {
                continue;
            }
            match self.visit(&exchange, keys, &mut reach) {
                Ok(next) => to_visit.extend(next),
                Err(problem) => reach.doubt = Some(format!("the routes from '{exchange}' are unknown: {problem}")),
            }
        }
        reach
    }

    /// Adds the queues that one exchange sends to, and returns the exchanges.
    fn visit(&mut self, name: &str, keys: &[&str], reach: &mut Reach) -> Result<Vec<String>> {
        if name.is_empty() {
            reach.queues.extend(keys.iter().map(|key| (*key).to_owned()));
            return Ok(Vec::new());
        }
        let Some(exchange) = self.exchanges.as_ref().map_err(String::clone)?.get(name) else { return Ok(Vec::new()) };
        if !self.bindings.contains_key(name) {
            if self.bindings.len() >= MAX_EXCHANGES {
                return Err(format!("damper reads the bindings of {MAX_EXCHANGES} exchanges at most"));
            }
            self.bindings.insert(name.to_owned(), (self.read_bindings)(name));
        }
        let kind = &exchange.kind;
        let undecided = || format!("a key does not tell where the {kind} exchange '{name}' sends it");
        let mut next = Vec::new();
        let mut is_routed = false;
        for binding in self.bindings[name].as_ref().map_err(String::clone)? {
            match binding.takes(kind, keys) {
                Some(false) => continue,
                Some(true) => is_routed = true,
                None => _ = reach.doubt.get_or_insert_with(undecided),
            }
            if binding.destination_type == "queue" {
                reach.queues.insert(binding.destination.clone());
            } else {
                next.push(binding.destination.clone());
            }
        }
        if !is_routed {
            next.extend(exchange.alternate(&self.policies)?);
        }
        Ok(next)
    }
}

impl Binding {
    /// `None` if the keys do not decide that, as on a headers exchange or a plugin's.
    fn takes(&self, exchange_kind: &str, keys: &[&str]) -> Option<bool> {
        match exchange_kind {
            "fanout" => Some(true),
            _ if keys.is_empty() => None,
            "direct" => Some(keys.contains(&self.routing_key.as_str())),
            "topic" => Some(keys.iter().any(|key| is_topic_match(&self.routing_key, key))),
            _ => None,
        }
    }
}

fn is_topic_match(pattern: &str, key: &str) -> bool {
    let words = topic_words(key);
    // Whether the pattern so far matches the first so many words.
    let mut matches: Vec<_> = (0..=words.len()).map(|count| count == 0).collect();
    for part in topic_words(pattern) {
        let extends = |count: usize| match part {
            "#" => matches[..=count].contains(&true),
            _ => count > 0 && matches[count - 1] && ["*", words[count - 1]].contains(&part),
        };
        matches = (0..=words.len()).map(extends).collect();
    }
    matches[words.len()]
}

/// An empty key has no word, so `*` does not match it.
fn topic_words(key: &str) -> Vec<&str> {
    if key.is_empty() { Vec::new() } else { key.split('.').collect() }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    /// From the exchange `a`: the queues, and whether that is sure. Each binding is its source, its key and its
    /// destination, which is a queue if it starts with `q`.
    fn follow(exchanges: Value, bindings: &[(&str, &str, &str)], key: &str) -> (Vec<String>, bool) {
        let bindings: Vec<_> = bindings.iter().map(|&(source, key, to)| [source, key, to].map(str::to_owned)).collect();
        let read = move |name: &str| {
            let own = bindings.iter().filter(|[source, ..]| source == name);
            let binding = |[_, key, to]: &[String; 3]| Binding {
                destination: to.clone(),
                destination_type: if to.starts_with('q') { "queue" } else { "exchange" }.to_owned(),
                routing_key: key.clone(),
            };
            Ok(own.map(binding).collect())
        };
        let hidden_policies = Err("they are hidden".to_owned());
        let reach =
            Routing::new(Ok(from_value(exchanges).unwrap()), hidden_policies, Box::new(read)).follow("a", &[key]);
        (reach.queues.into_iter().collect(), reach.doubt.is_none())
    }

    #[test]
    fn a_topic_matches_by_words() {
        let patterns = ["#", "order.*", "order.#.created", "#.created", "*", "order", "order.*.*"];
        let matches = patterns.map(|pattern| is_topic_match(pattern, "order.created"));
        assert_eq!(matches, [true, true, true, true, false, false, false]);
        assert_eq!(["#", "", "*"].map(|pattern| is_topic_match(pattern, "")), [true, true, false]);
    }

    #[test]
    fn a_cycle_of_exchanges_ends() {
        let exchanges = json!([{ "name": "a", "type": "fanout" }, { "name": "b", "type": "direct" }]);
        let bindings = [("a", "", "b"), ("b", "k", "a"), ("b", "k", "q1"), ("b", "other", "q2")];
        assert_eq!(follow(exchanges, &bindings, "k"), (vec!["q1".to_owned()], true));
    }

    #[test]
    fn an_alternate_exchange_gets_only_what_no_binding_takes() {
        let exchanges = json!([
            { "name": "a", "type": "direct", "arguments": { "alternate-exchange": "b" } },
            { "name": "b", "type": "fanout" },
        ]);
        let bindings = [("a", "k", "q1"), ("b", "", "q2")];
        assert_eq!(follow(exchanges.clone(), &bindings, "k"), (vec!["q1".to_owned()], true));
        assert_eq!(follow(exchanges, &bindings, "other"), (vec!["q2".to_owned()], true));
    }

    #[test]
    fn what_a_key_does_not_decide_is_in_doubt() {
        for kind in ["headers", "x-consistent-hash"] {
            let exchanges = json!([{ "name": "a", "type": kind }]);
            assert_eq!(follow(exchanges, &[("a", "k", "q1")], "k"), (vec!["q1".to_owned()], false));
        }
        let under_an_unread_policy = json!([{ "name": "a", "type": "direct", "policy": "p" }]);
        assert_eq!(follow(under_an_unread_policy, &[], "k"), (Vec::new(), false));
    }

    #[test]
    fn a_chain_past_the_bound_is_in_doubt() {
        let names: Vec<_> = (1..=MAX_EXCHANGES + 1).map(|length| "a".repeat(length)).collect();
        let exchanges = names.iter().map(|name| json!({ "name": name, "type": "fanout" })).collect();
        let mut bindings: Vec<_> = names.windows(2).map(|pair| (pair[0].as_str(), "", pair[1].as_str())).collect();
        bindings.push(("a", "", "q1"));
        assert_eq!(follow(exchanges, &bindings, "k"), (vec!["q1".to_owned()], false));
    }
}
