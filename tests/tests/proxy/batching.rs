//! Batch scheduling, as Linux reports it.

use std::thread::sleep;
use std::time::Duration;

use damper_tests::{Damper, Raw, Vhost, eventually, eventually_eq};

use crate::publishers::publish_frames;

const NORMAL: &str = "0";
const BATCH: &str = "3";

fn policy(damper: &Damper) -> String {
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", damper.pid())).unwrap();
    stat.split(' ').nth(40).unwrap().to_owned()
}

/// The burst is small enough to arrive in a read or two, so that it is a rush on a machine of any speed.
fn policy_in_a_burst(damper: &Damper) -> String {
    let mut raw = Raw::connect(&damper.endpoint);
    raw.send_bytes(&publish_frames("nowhere", b"").repeat(2500));
    let seen: Vec<_> = (0..20).map(|_| policy(damper)).inspect(|_| sleep(Duration::from_millis(5))).collect();
    raw.close();
    seen.into_iter().max().unwrap()
}

#[test]
fn a_rush_is_relayed_in_batches_until_it_ends() {
    let vhost = Vhost::fresh();
    let damper = vhost.damper("");
    assert_eq!(policy(&damper), NORMAL);
    eventually("a burst turns batching on", || policy_in_a_burst(&damper) == BATCH);
    eventually_eq("the policy after it", NORMAL, || policy(&damper));
}

#[test]
fn batching_can_be_turned_off() {
    let vhost = Vhost::fresh();
    let damper = vhost.damper("batch_when_busy = false");
    assert!((0..5).all(|_| policy_in_a_burst(&damper) == NORMAL));
}
