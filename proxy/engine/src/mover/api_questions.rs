//! What a side connection's workers want to know from the management API. They are asked one at a time, and nothing
//! waits for an answer. The server does the asking.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use damper_broker::amqp::login::Login;
use damper_broker::queue::{ApiError, Policies, QueueReport};
use damper_policy::Time;

use super::line::Line;

/// Queues that fail together share one reading of their vhost's policies.
const POLICIES_LAST: Duration = Duration::from_secs(5);
/// An API that does not answer is left alone for twice as long each time, from the first of these to the second.
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// Each refused login is a warning in the broker's log.
const REFUSED_FOR: Duration = Duration::from_secs(600);

pub struct ApiQuestion {
    pub queues: Vec<String>,
    /// `None` asks for them too.
    pub policies: Option<Arc<Policies>>,
    /// The index of the upstream, and the name that it gave its cluster.
    pub node: usize,
    pub cluster: String,
    /// That of the side connection.
    pub login: Login,
}

pub struct ApiAnswer {
    pub policies: Arc<Policies>,
    /// Of those queues that exist.
    pub reports: Vec<(String, QueueReport)>,
}

#[derive(Clone)]
pub struct ApiFailure {
    pub error: ApiError,
    /// Until then every question gets this error, without being asked.
    pub stands_until: Time,
    pause: Duration,
}

#[derive(Default)]
pub struct ApiQuestions {
    askers: Line,
    /// The worker whose question is under way.
    asking: Option<Rc<str>>,
    /// With the time at which they were read.
    policies: Option<(Arc<Policies>, Time)>,
    failure: Option<ApiFailure>,
}

impl ApiQuestions {
    pub fn add(&mut self, key: &str) {
        self.askers.join(key);
    }

    pub fn next_asker(&mut self) -> Option<Rc<str>> {
        if self.asking.is_some() {
            return None;
        }
        self.askers.take_first()
    }

    pub fn standing_failure(&self, now: Time) -> Option<ApiFailure> {
        self.failure.clone().filter(|failure| now < failure.stands_until)
    }

    /// The login or the settings have changed.
    pub fn forget_failure(&mut self) {
        self.failure = None;
    }

    /// Returns the policies, if they need not be read again.
    pub fn begin(&mut self, asker: Rc<str>, now: Time) -> Option<Arc<Policies>> {
        self.asking = Some(asker);
        let fresh = self.policies.as_ref().filter(|(_, read_at)| now - *read_at < POLICIES_LAST);
        fresh.map(|(policies, _)| policies.clone())
    }

    /// Returns the worker that asked.
    pub fn finish(&mut self, answer: &mut Result<ApiAnswer, ApiError>, now: Time) -> Option<Rc<str>> {
        match answer {
            Ok(answer) => self.keep_policies(&mut answer.policies, now),
            Err(error) => self.keep_failure(error, now),
        }
        self.asking.take()
    }

    fn keep_policies(&mut self, policies: &mut Arc<Policies>, now: Time) {
        self.failure = None;
        match &self.policies {
            Some((known, _)) if Arc::ptr_eq(known, policies) => return,
            // Each queue keeps those that it was last told, so equal ones must not take up memory twice.
            Some((known, _)) if known == policies => *policies = known.clone(),
            _ => {}
        }
        self.policies = Some((policies.clone(), now));
    }

    fn keep_failure(&mut self, error: &ApiError, now: Time) {
        if self.failure.as_ref().is_none_or(|last| last.error != *error) {
            tracing::info!(cause = %error, "the policies of failing queues cannot be read");
        }
        let last_pause = self.failure.as_ref().map_or(Duration::ZERO, |last| last.pause);
        let pause = match error {
            ApiError::Refused(_) => REFUSED_FOR,
            ApiError::Unavailable(_) => (last_pause * 2).clamp(SHORTEST_PAUSE, LONGEST_PAUSE),
        };
        self.failure = Some(ApiFailure { error: error.clone(), stands_until: now + pause, pause });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mover::fixtures::at;

    #[test]
    fn one_question_runs_at_a_time_and_the_next_shares_its_policies() {
        let mut questions = ApiQuestions::default();
        ["a", "b"].into_iter().for_each(|key| questions.add(key));
        let first = questions.next_asker().unwrap();
        assert!(questions.begin(first, at(0)).is_none() && questions.next_asker().is_none());
        let answer = &mut Ok(ApiAnswer { policies: Arc::default(), reports: Vec::new() });
        assert_eq!(questions.finish(answer, at(0)).as_deref(), Some("a"));
        let second = questions.next_asker().unwrap();
        assert!(questions.begin(second.clone(), at(4)).is_some() && questions.begin(second, at(5)).is_none());
    }

    #[test]
    fn a_refused_login_is_not_tried_again_soon() {
        let mut questions = ApiQuestions::default();
        questions.finish(&mut Err(ApiError::Refused("no".to_owned())), at(0));
        assert_eq!([599, 600].map(|second| questions.standing_failure(at(second)).is_some()), [true, false]);
    }
}
