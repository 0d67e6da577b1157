//! What came of each of a worker's calls, and when. A step with no result has not been taken, or must be taken again.

use std::collections::BTreeMap;
use std::time::Duration;

use damper_policy::Time;

use super::step::{Status, Step};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StepResult {
    Done,
    /// The answer is no, and nothing is amiss.
    Absent,
    Failed,
}

#[derive(Default)]
pub struct StepResults {
    by_step: BTreeMap<Step, (StepResult, Time)>,
}

impl StepResults {
    pub fn get(&self, step: Step) -> Option<StepResult> {
        self.by_step.get(&step).map(|(result, _)| *result)
    }

    pub fn is_done(&self, step: Step) -> bool {
        self.get(step) == Some(StepResult::Done)
    }

    pub fn is_absent(&self, step: Step) -> bool {
        self.get(step) == Some(StepResult::Absent)
    }

    pub fn has_failed(&self, step: Step) -> bool {
        self.get(step) == Some(StepResult::Failed)
    }

    pub fn failed_steps(&self) -> impl Iterator<Item = Step> {
        self.by_step.keys().copied().filter(|step| self.has_failed(*step))
    }

    /// Also true for a step that has no result.
    pub fn is_older(&self, step: Step, age: Duration, now: Time) -> bool {
        self.by_step.get(&step).is_none_or(|(_, at)| now - *at >= age)
    }

    /// A look has found the failed queue, or a declare has made it.
    pub fn show_failed_queue(&self) -> bool {
        self.is_done(Step::FindFailed) || self.is_done(Step::DeclareFailed)
    }

    /// How far a series of steps has got. The first one that is not done decides.
    pub fn status(&self, steps: &[Step]) -> Status {
        match steps.iter().copied().find(|step| !self.is_done(*step)) {
            None => Status::Ready,
            Some(step) if self.get(step).is_none() => Status::Needs(step),
            Some(step) => Status::Broken(step),
        }
    }

    pub fn set(&mut self, step: Step, result: StepResult, now: Time) {
        self.by_step.insert(step, (result, now));
    }

    pub fn forget(&mut self, step: Step) {
        self.by_step.remove(&step);
    }

    pub fn forget_if_absent(&mut self, step: Step) {
        if self.is_absent(step) {
            self.forget(step);
        }
    }

    pub fn forget_all_but(&mut self, kept: &[Step]) {
        self.by_step.retain(|step, _| kept.contains(step));
    }
}
