//! Copies that await their confirm, and the way on when one does not come.
//!
//! An unconfirmed copy may well be stored, so whatever takes its place is a duplicate. To keep that to one, a route
//! that has left a copy unanswered takes only a trial now and then, which waits far longer, until a confirm shows it alive.

use std::collections::BTreeMap;
use std::time::Duration;

use damper_broker::stored::Route;
use damper_codec::Settle;
use damper_policy::Time;

use super::job::{Job, JobResult};
use crate::mover::deadline::{Deadline, Progress};
use crate::mover::request::LONGEST_COPY;

/// After a trial has gone unanswered too. Then another message may try.
const DEAD_FOR: Duration = Duration::from_secs(10);

pub struct SentCopy {
    pub job: Job,
    pub route: Route,
    pub returned: bool,
    pub deadline: Deadline,
    is_trial: bool,
}

#[derive(Clone, Copy, Default)]
struct RouteState {
    progress: Progress,
    /// The number of its newest confirmed publish.
    confirmed_through: u64,
    silent_since: Option<Time>,
    dead_until: Option<Time>,
    /// An overdue copy has been picked to go again as the trial.
    has_repeated: bool,
}

/// All maps are by publish number.
#[derive(Default)]
pub struct Confirms {
    published: u64,
    timely: BTreeMap<u64, SentCopy>,
    overdue: BTreeMap<u64, SentCopy>,
    /// Given up, but a late confirm still shows the route alive.
    abandoned: BTreeMap<u64, Route>,
    routes: [RouteState; 3],
}

impl Confirms {
    /// No answer is expected soon, so a call may risk the channel.
    pub fn are_settled(&self) -> bool {
        self.timely.is_empty()
    }

    pub fn count_on(&self, route: Route) -> usize {
        self.timely.values().filter(|copy| copy.route == route).count()
    }

    /// Copies that add to the wait queue, and do not replace one of its entries.
    pub fn count_new_waiting(&self) -> usize {
        self.timely.values().filter(|copy| copy.route == Route::Wait && copy.job.is_from_session()).count()
    }

    pub fn is_empty(&self) -> bool {
        self.timely.is_empty() && self.overdue.is_empty()
    }

    pub fn has_silent_route(&self) -> bool {
        self.routes.iter().any(|route| route.silent_since.is_some())
    }

    /// Even its trial is unanswered.
    pub fn is_dead(&self, route: Route) -> bool {
        self.routes[route as usize].dead_until.is_some()
    }

    pub fn has_room(&self, route: Route, most: usize) -> bool {
        if self.is_silent(route) {
            return !self.is_dead(route) && !self.timely.values().any(|copy| copy.route == route && copy.is_trial);
        }
        self.timely.len() < most || self.count_on(route) < most
    }

    pub fn push(&mut self, job: Job, route: Route, now: Time) {
        let (deadline, is_trial) = (Deadline::new(now, job.body.lease.amount()), self.is_silent(route));
        self.published += 1;
        self.timely.insert(self.published, SentCopy { job, route, returned: false, deadline, is_trial });
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut SentCopy> {
        self.timely.values_mut().chain(self.overdue.values_mut())
    }

    pub fn take_answered(&mut self, answer: Settle, now: Time) -> Vec<SentCopy> {
        let covered = if answer.multiple { 0 } else { answer.tag }..=answer.tag;
        while let Some((&number, &route)) = self.abandoned.range(covered.clone()).next() {
            self.abandoned.remove(&number);
            self.routes[route as usize].answered(number);
        }
        let mut answered = Vec::new();
        for copies in [&mut self.overdue, &mut self.timely] {
            while let Some(number) = copies.range(covered.clone()).next().map(|(number, _)| *number) {
                let Some(copy) = copies.remove(&number) else { break };
                let state = &mut self.routes[copy.route as usize];
                state.answered(number);
                state.progress.answered(&copy.deadline, now);
                answered.push(copy);
            }
        }
        answered
    }

    /// Returns the route of a copy that has just become overdue.
    pub fn review(
        &mut self,
        mut is_past: impl FnMut(&mut Deadline) -> bool,
        now: Time,
    ) -> (Option<Route>, Vec<JobResult>) {
        let (mut late, mut results) = (None, Vec::new());
        while let Some(mut oldest) = self.timely.first_entry() {
            let state = &mut self.routes[oldest.get().route as usize];
            oldest.get_mut().deadline.follow(state.progress);
            if !is_past(&mut oldest.get_mut().deadline) {
                break;
            }
            let (number, copy) = oldest.remove_entry();
            if number > state.confirmed_through {
                state.silent_since = Some(now);
                state.dead_until = copy.is_trial.then(|| now + DEAD_FOR).or(state.dead_until);
            }
            late = Some(copy.route);
            if copy.job.is_from_session() && !copy.is_trial {
                self.abandoned.insert(number, copy.route);
                results.push(JobResult::GiveUp(copy.job));
            } else {
                self.overdue.insert(number, copy);
            }
        }
        self.forget_old_silence(now);
        while let Some(copy) = self.next_to_repeat().and_then(|number| self.overdue.remove(&number)) {
            self.routes[copy.route as usize].has_repeated = self.is_silent(copy.route);
            results.push(JobResult::Repeat(copy.job));
        }
        (late, results)
    }

    /// Only a fresh channel can help.
    pub fn has_waited_too_long(&self, now: Time) -> bool {
        self.overdue.values().next().is_some_and(|oldest| now - oldest.deadline.sent_at() >= LONGEST_COPY)
    }

    /// The channel has gone. Newest first.
    pub fn take_all(&mut self) -> impl Iterator<Item = JobResult> + use<> {
        let routes = self.routes.map(|route| RouteState { silent_since: route.silent_since, ..RouteState::default() });
        let Self { timely, overdue, .. } = std::mem::replace(self, Self { routes, ..Self::default() });
        let repeated = timely.into_values().rev().map(|copy| JobResult::Repeat(copy.job));
        repeated.chain(overdue.into_values().rev().map(|copy| JobResult::GiveUp(copy.job)))
    }

    fn is_silent(&self, route: Route) -> bool {
        self.routes[route as usize].silent_since.is_some()
    }

    fn forget_old_silence(&mut self, now: Time) {
        let is_old = |since: &mut Time| now - *since >= LONGEST_COPY + Duration::from_secs(60);
        for route in &mut self.routes {
            route.silent_since.take_if(is_old);
            route.dead_until.take_if(|until| now >= *until);
        }
        self.abandoned.retain(|_, route| self.routes[*route as usize].silent_since.is_some());
    }

    /// One whose confirm is lost for sure, since a later one on its route has come. Or else one as the trial, unless
    /// its message may have a duplicate already from another step of its way.
    fn next_to_repeat(&self) -> Option<u64> {
        let is_next = |(number, copy): &(&u64, &SentCopy)| {
            let state = &self.routes[copy.route as usize];
            let is_only_doubt = self.abandoned.is_empty()
                && self.overdue.values().all(|other| other.route == copy.route && !other.is_trial);
            **number < state.confirmed_through
                || (state.silent_since.is_some() && !state.has_repeated && is_only_doubt && self.timely.is_empty())
        };
        self.overdue.iter().find(is_next).map(|(number, _)| *number)
    }
}

impl RouteState {
    fn answered(&mut self, number: u64) {
        (self.confirmed_through, self.silent_since) = (self.confirmed_through.max(number), None);
        (self.has_repeated, self.dead_until) = (false, None);
    }
}

#[cfg(test)]
mod tests {
    use damper_codec::Outcome;

    use super::*;
    use crate::mover::fixtures::at;
    use crate::mover::worker::fixtures::{of_session, of_window};

    fn review(confirms: &mut Confirms, now: Time) -> Vec<&'static str> {
        let (_, results) = confirms.review(|deadline| deadline.has_passed(Progress::default(), false, now), now);
        results.iter().map(|result| if let JobResult::GiveUp(_) = result { "give up" } else { "repeat" }).collect()
    }

    #[test]
    fn an_unconfirmed_copy_is_given_up_and_then_one_patient_trial_goes() {
        let mut confirms = Confirms::default();
        confirms.push(of_session(), Route::Wait, at(0));
        assert_eq!([review(&mut confirms, at(9)), review(&mut confirms, at(10))], [vec![], vec!["give up"]]);
        assert!(confirms.has_room(Route::Wait, 256) && confirms.are_settled());
        confirms.push(of_session(), Route::Wait, at(11));
        assert!(!confirms.has_room(Route::Wait, 256) && confirms.has_room(Route::Failed, 8));
        assert!(review(&mut confirms, at(70)).is_empty() && confirms.is_dead(Route::Wait));
        assert!(review(&mut confirms, at(80)).is_empty() && confirms.has_room(Route::Wait, 256), "for another message");
        assert_eq!(confirms.take_answered(Settle::one(2, Outcome::Ack), at(80)).len(), 1);
        assert!(!confirms.has_silent_route() && confirms.is_empty());
    }

    #[test]
    fn of_unconfirmed_retries_one_goes_again_and_the_rest_only_once_their_confirms_are_lost() {
        let mut confirms = Confirms::default();
        (0..3).for_each(|_| confirms.push(of_window(), Route::Back, at(0)));
        assert_eq!([review(&mut confirms, at(10)), review(&mut confirms, at(11))], [vec!["repeat"], vec![]]);
        confirms.push(of_window(), Route::Back, at(11));
        assert_eq!(confirms.take_answered(Settle::one(2, Outcome::Ack), at(12)).len(), 1);
        confirms.take_answered(Settle::one(4, Outcome::Ack), at(12));
        assert_eq!(review(&mut confirms, at(12)), ["repeat"]);
    }

    #[test]
    fn a_retry_is_not_repeated_while_its_message_may_have_a_duplicate() {
        let mut confirms = Confirms::default();
        confirms.push(of_session(), Route::Wait, at(0));
        confirms.push(of_window(), Route::Back, at(1));
        assert_eq!([review(&mut confirms, at(10)), review(&mut confirms, at(70))], [vec!["give up"], vec![]]);
        assert!(!confirms.has_waited_too_long(at(70)) && confirms.has_waited_too_long(at(301)));
    }
}
