//! Finds a queue's arguments over AMQP, which cannot read them. A refused declare names one argument that differs, so
//! the search corrects its guess until the broker accepts it. Only then are the arguments known.

use amq_protocol::protocol::{AMQPClass, queue};
use damper_codec::put::short_string;
use serde_json::Value;

use super::arguments::{Arguments, TYPE};
use super::facts::{Known, Unknown};
use crate::amqp::refusal::{ACCESS_REFUSED, PRECONDITION_FAILED, Refusal};

/// More than a queue's arguments can take, at three declares for one whose refusal is cut short.
const MOST_DECLARES: usize = 48;
/// Invalid, so that the declare cannot bring back a queue that has just been deleted. It is a stream's argument, which
/// the broker does not compare for other queues, or only after those that matter here.
const INVALID: (&str, &str) = ("x-max-age", "damper asks the queue's arguments");

pub struct ArgumentSearch {
    queue: String,
    is_durable: bool,
    is_auto_delete: bool,
    /// The broker has accepted the two flags above. It compares them before any argument.
    knows_flags: bool,
    guess: Arguments,
    /// Each argument and value that a refusal has led to. One that comes twice shows that the search is stuck.
    tried: Vec<(String, Value)>,
}

#[derive(Debug, PartialEq)]
pub enum SearchStep {
    DeclareAgain,
    /// The queue is missing or out of reach, so a later search may do better.
    Interrupted,
    Done(Known<Arguments>),
}

impl ArgumentSearch {
    /// For RabbitMQ alone. Another broker words its refusals otherwise, and might create the queue.
    pub fn new(queue: &str) -> Self {
        Self::starting_from(queue, Arguments::default())
    }

    /// With what the queue's arguments were last known to be.
    pub fn starting_from(queue: &str, mut guess: Arguments) -> Self {
        // With relaxed checks, a quorum queue accepts a declare as classic and hides its `x-overflow`.
        guess.set(TYPE, "quorum".into());
        Self::from_guess(queue, guess)
    }

    /// A good guess saves refusals, each of which is an error in the broker's log.
    pub fn from_guess(queue: &str, guess: Arguments) -> Self {
        Self {
            queue: queue.to_owned(),
            is_durable: true,
            is_auto_delete: false,
            knows_flags: false,
            guess,
            tried: Vec::new(),
        }
    }

    pub fn declare(&self) -> AMQPClass {
        let mut arguments = self.guess.clone();
        arguments.set(INVALID.0, INVALID.1.into());
        AMQPClass::Queue(queue::AMQPMethod::Declare(queue::Declare {
            queue: short_string(&self.queue),
            durable: self.is_durable,
            auto_delete: self.is_auto_delete,
            arguments: arguments.to_field_table(),
            ..Default::default()
        }))
    }

    /// `None` until an answer has shown it, which is usually the first.
    pub fn is_auto_delete(&self) -> Option<bool> {
        self.knows_flags.then_some(self.is_auto_delete)
    }

    /// Takes the broker's answer to `declare`.
    pub fn on_answer(&mut self, answer: Result<(), &Refusal>) -> SearchStep {
        let Err(refusal) = answer else {
            self.knows_flags = true;
            return SearchStep::Done(Ok(self.guess.clone()));
        };
        let difference = Difference::read(&refusal.text);
        self.knows_flags |= difference.as_ref().is_some_and(|difference| difference.key.starts_with("x-"));
        match (refusal.code, difference) {
            (ACCESS_REFUSED, _) => self.give_up("the login may not configure the queue"),
            (PRECONDITION_FAILED, Some(difference)) if difference.key == INVALID.0 => {
                SearchStep::Done(Ok(self.guess.clone()))
            }
            (PRECONDITION_FAILED, Some(difference)) => self.correct(difference),
            // The broker has tried to create the queue.
            (PRECONDITION_FAILED, None) if refusal.text.contains("invalid") => SearchStep::Interrupted,
            (PRECONDITION_FAILED, None) => self.give_up("the broker does not say which argument differs"),
            _ => SearchStep::Interrupted,
        }
    }

    fn correct(&mut self, Difference { key, current }: Difference<'_>) -> SearchStep {
        let candidates = match (key, current) {
            ("durable", _) => vec![Value::from(!self.is_durable)],
            ("auto_delete", _) => vec![Value::from(!self.is_auto_delete)],
            // Newer brokers fill in a type that is left out, and older ones do not.
            (TYPE, Current::Whole(Value::Null)) => vec![Value::Null, "classic".into()],
            (_, Current::Whole(value)) => vec![value],
            (TYPE, Current::CutShort) => vec!["classic".into(), Value::Null, "stream".into()],
            // A dead-letter key is often the queue's name. Any other text makes the next refusal 30 characters shorter.
            (_, Current::CutShort) => vec![self.queue.as_str().into(), "".into()],
        };
        let is_new = |value: &Value| !self.tried.iter().any(|(tried_key, tried)| tried_key == key && tried == value);
        let untried = if self.tried.len() < MOST_DECLARES { candidates.into_iter().find(is_new) } else { None };
        let Some(value) = untried else {
            return self.give_up(&format!("the broker's refusals do not give away its {key:.60}"));
        };
        self.tried.push((key.to_owned(), value.clone()));
        match key {
            "durable" => self.is_durable = !self.is_durable,
            "auto_delete" => self.is_auto_delete = !self.is_auto_delete,
            _ => self.guess.set(key, value),
        }
        SearchStep::DeclareAgain
    }

    fn give_up(&self, why: &str) -> SearchStep {
        SearchStep::Done(Err(Unknown::Unanswered(why.to_owned())))
    }
}

/// As in "inequivalent arg 'x-max-length' for queue 'q' in vhost '/': received none but current is the value '5' of
/// type 'long'".
struct Difference<'a> {
    key: &'a str,
    current: Current,
}

enum Current {
    /// `Null` where the queue has no such argument.
    Whole(Value),
    /// The broker cuts a refusal at 255 characters.
    CutShort,
}

impl<'a> Difference<'a> {
    fn read(refusal: &'a str) -> Option<Self> {
        let (key, rest) = refusal.split_once("inequivalent arg '")?.1.split_once('\'')?;
        let value = rest.rsplit_once(" but current is ").and_then(|(_, current)| read_value(current));
        Some(Self { key, current: value.map_or(Current::CutShort, Current::Whole) })
    }
}

/// From `none`, `'5'` or `the value '5' of type 'long'`. A wrong reading costs only one more refusal.
fn read_value(current: &str) -> Option<Value> {
    if current == "none" {
        return Some(Value::Null);
    }
    let quoted = current.strip_prefix("the value ").unwrap_or(current).strip_prefix('\'')?;
    let (value, kind) = quoted.split_once("' of type ").or_else(|| quoted.rsplit_once('\''))?;
    Some(match (value.parse::<i64>(), value.parse::<bool>()) {
        _ if kind == "'longstr'" => value.into(),
        (Ok(number), _) => number.into(),
        (_, Ok(flag)) => flag.into(),
        _ => value.into(),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const COMPARED: [&str; 6] =
        ["x-dead-letter-exchange", "x-dead-letter-routing-key", "x-max-length", "x-overflow", "x-flag", TYPE];

    /// Words and cuts its refusals as RabbitMQ does, and has its relaxed checks.
    fn search(name: &str, actual: Value) -> Known<Arguments> {
        let actual: Arguments = serde_json::from_value(actual).unwrap();
        let mut search = ArgumentSearch::new(name);
        loop {
            let is_relaxed = actual.get(TYPE) == "quorum" && search.guess.get(TYPE) == "classic";
            let is_compared = |key: &&str| !(is_relaxed && ["x-overflow", TYPE].contains(key));
            let differing =
                COMPARED.into_iter().filter(is_compared).find(|key| search.guess.get(key) != actual.get(key));
            let refusal = differing.map(|key| refusal(name, key, search.guess.get(key), actual.get(key)));
            match search.on_answer(refusal.as_ref().map_or(Ok(()), Err)) {
                SearchStep::DeclareAgain => {}
                SearchStep::Done(found) => return found,
                SearchStep::Interrupted => panic!("{refusal:?}"),
            }
        }
    }

    fn refusal(name: &str, key: &str, received: &Value, current: &Value) -> Refusal {
        let is_typed = received.is_null() || current.is_null();
        let show = |value: &Value| match value {
            Value::Null => "none".to_owned(),
            Value::String(text) if is_typed => format!("the value '{text}' of type 'longstr'"),
            Value::String(text) => format!("'{text}'"),
            other if is_typed => format!("the value '{other}' of type 'long'"),
            other => format!("'{other}'"),
        };
        let text = format!(
            "PRECONDITION_FAILED - inequivalent arg '{key}' for queue '{name}' in vhost 'shop': received {} but current is {}",
            show(received),
            show(current)
        );
        Refusal { code: 406, text: if text.len() > 255 { format!("{text:.252}...") } else { text } }
    }

    #[test]
    fn each_kind_of_value_is_found() {
        for actual in [
            json!({}),
            json!({ "x-queue-type": "classic", "x-max-length": 5, "x-flag": true, "x-dead-letter-routing-key": "7" }),
            json!({ "x-queue-type": "quorum", "x-max-length": 5, "x-overflow": "reject-publish" }),
        ] {
            assert_eq!(search("q", actual.clone()), Ok(serde_json::from_value(actual).unwrap()));
        }
    }

    #[test]
    fn a_refusal_that_is_cut_short_is_never_taken_for_no_argument() {
        for length in 1..=240 {
            let name = "q".repeat(length);
            for key in [name.clone(), format!("{name}.dead")] {
                let actual = json!({ "x-dead-letter-routing-key": key, "x-max-length": 10, "x-queue-type": "quorum" });
                let found = search(&name, actual.clone());
                assert!(found.is_ok() || length > 60, "{length}: {found:?}");
                assert!(found.is_err() || found == Ok(serde_json::from_value(actual).unwrap()), "{length}: {found:?}");
            }
        }
    }

    #[test]
    fn a_queue_that_is_gone_or_out_of_reach_only_interrupts_the_search() {
        for (code, text) in [(404, "NOT_FOUND - home node is down"), (406, "invalid arg 'x-max-age' for queue 'q'")] {
            let refusal = Refusal { code, text: text.to_owned() };
            assert_eq!(ArgumentSearch::new("q").on_answer(Err(&refusal)), SearchStep::Interrupted);
        }
    }
}
