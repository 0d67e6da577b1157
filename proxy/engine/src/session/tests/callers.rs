//! With `shed.who = "callers"`, only a publisher that waits for the answer, outside any job, is refused.

use damper_codec::Outcome::Ack;

use super::*;
use crate::mover::request::DIRECT_REPLY_TO;

const JAVA: [(&str, &str); 2] = [("product", "RabbitMQ"), ("platform", "Java")];

impl Script {
    /// Another connection through the same sidecar.
    fn beside(&self) -> Self {
        Self::on(self.shared.clone(), self.now)
    }

    /// A listener on another connection, which holds so many jobs.
    fn listener_holding(&self, jobs: u64) -> Self {
        let mut listener = self.reconnect();
        for tag in 1..=jobs {
            listener.broker(&deliver(tag, "job"));
        }
        listener.forget()
    }

    /// Lets the time pass for both.
    fn wait_with(&mut self, other: &mut Self, millis: u64) {
        self.wait(millis);
        other.wait(millis);
    }

    fn with_confirms_on(mut self, number: u16) -> Self {
        self.client(&[call(number, calls::open_channel()), call(number, calls::select_confirms())].concat());
        self.broker(&call(number, AMQPClass::Channel(channel::AMQPMethod::OpenOk(channel::OpenOk {}))));
        self.broker(&select_ok(number));
        self.forget()
    }

    fn transacted(mut self) -> Self {
        self.client(&call(1, calls::select_transactions()));
        self.forget()
    }
}

fn sidecar() -> Script {
    Script::new(|_| {})
}

fn with_a_small_buffer() -> Script {
    Script::new(|settings| settings.shed.buffer_bytes = 1000)
}

fn publish_to(channel: u16, body: &str) -> Vec<u8> {
    publish_on(channel, header_for(body.as_bytes()), body.as_bytes())
}

fn ack(tag: u64) -> Vec<u8> {
    settle(Ack, tag, false)
}

#[test]
fn a_caller_is_refused_after_a_second_and_then_at_once() {
    let mut script = sidecar().confirming();
    let alarm = script.alarm();
    script.client(&publish("first"));
    script.wait(990);
    assert_eq!(script.client_got(), NOTHING);
    script.wait(10);
    assert_eq!(script.client_got(), ["Discard 1"]);
    script.wait(5);
    script.client(&publish("second"));
    script.wait(10);
    assert_eq!(script.client_got(), ["Discard 2"]);

    drop(alarm);
    script.client(&publish("third"));
    script.broker(&ack(1));
    assert_eq!(script.broker_got(), ["Publish third"]);
    assert_eq!(script.client_got(), ["Ack 3"]);
    assert_eq!(script.shared.backlog.used(), 0);
}

#[test]
fn a_publish_goes_on_if_the_alarm_ends_before_its_refusal() {
    let mut script = sidecar().confirming();
    let alarm = script.alarm();
    script.client(&publish("a"));
    script.wait(500);
    drop(alarm);
    script.wait(1);
    assert_eq!(script.broker_got(), ["Publish a"]);
}

#[test]
fn a_jobs_publish_on_another_connection_waits_out_an_alarm_whenever_that_began() {
    for is_known in [true, false] {
        let mut results = sidecar().confirming();
        let _worker = results.listener_holding(3);
        let known_alarm = is_known.then(|| results.alarm());
        results.client(&publish("result"));
        let alarm = known_alarm.unwrap_or_else(|| results.alarm());
        results.wait(20_000);
        assert_eq!(results.client_got(), NOTHING);
        assert!(results.shared.nodes[0].has_waiting_publishes());

        drop(alarm);
        results.wait(1);
        assert_eq!(results.broker_got(), ["Publish result"]);
        results.broker(&ack(1));
        assert_eq!(results.client_got(), ["Ack 1"]);
        assert!(!results.shared.nodes[0].has_waiting_publishes());
    }
}

#[test]
fn a_jobs_publish_waits_out_a_stall_that_refuses_a_caller() {
    let mut caller = sidecar().confirming();
    caller.client(&publish("times out"));
    caller.wait(1100);
    caller.client(&publish("refused"));
    caller.wait(300);
    assert_eq!(caller.client_got(), ["Discard 1", "Discard 2"]);

    let mut results = caller.beside().confirming();
    let _worker = results.listener_holding(1);
    results.client(&publish("result"));
    results.wait(20_000);
    results.broker(&ack(1));
    assert_eq!(results.broker_got(), ["Publish result"]);
    assert_eq!(results.client_got(), ["Ack 1"]);
}

#[test]
fn a_jobs_publish_goes_without_a_slot_where_a_caller_is_refused() {
    for has_job in [true, false] {
        // A confirm that takes 900 ms leaves room for one publish in flight.
        let mut first = sidecar().confirming();
        first.client(&publish("slow"));
        first.wait(900);
        first.broker(&ack(1));
        first.client(&publish("takes the slot"));

        let mut second = first.beside().confirming();
        let _worker = second.listener_holding(has_job.into());
        second.client(&publish("next"));
        second.wait(1500);
        let outcome = [second.client_got(), second.broker_got()].concat();
        assert_eq!(outcome, [if has_job { "Publish next" } else { "Discard 1" }]);
    }
}

#[test]
fn a_caller_is_refused_once_the_jobs_that_the_app_held_are_settled() {
    for is_known in [true, false] {
        let mut caller = sidecar().confirming();
        let mut listener = caller.listener_holding(2);
        let _alarm = is_known.then(|| caller.alarm());
        caller.client(&publish("request"));
        caller.wait_with(&mut listener, 2000);
        listener.client(&ack(2));
        listener.broker(&deliver(3, "later job"));
        caller.wait_with(&mut listener, 2000);
        assert_eq!(caller.client_got(), NOTHING);
        listener.client(&ack(1));
        caller.wait(60);
        assert_eq!(caller.client_got(), ["Discard 1"]);
    }
}

/// Returns how long a caller waits beside a listener that has 250 jobs prefetched, and settles one each 20 ms.
fn millis_to_refuse(client: &[(&str, &str)], tags: impl Iterator<Item = u64>) -> u64 {
    let mut caller = sidecar().confirming();
    let mut listener = Script::of_client(client, caller.shared.clone(), caller.now).consuming();
    for tag in 1..=250 {
        listener.broker(&deliver(tag, "job"));
    }
    let _alarm = caller.alarm();
    caller.client(&publish("request"));
    let began = caller.now;
    for tag in tags {
        caller.wait_with(&mut listener, 20);
        listener.client(&ack(tag));
        if !caller.client_got().is_empty() {
            break;
        }
    }
    (caller.now - began).as_millis() as u64
}

#[test]
fn jobs_that_are_only_prefetched_keep_no_caller_waiting() {
    assert_eq!(millis_to_refuse(&JAVA, 1..=250), 1000);
    // In these two, any of the 250 may be running.
    assert_eq!(millis_to_refuse(&JAVA, [2, 1].into_iter().chain(3..=250)), 5000);
    assert_eq!(millis_to_refuse(&[("product", "aiormq")], 1..=250), 5000);
}

#[test]
fn a_handler_that_acks_and_then_publishes_is_not_refused() {
    let mut results = sidecar().confirming();
    let mut worker = results.listener_holding(1);
    let _alarm = results.alarm();
    worker.client(&ack(1));
    results.client(&publish("result"));
    results.wait_with(&mut worker, 5);
    worker.broker(&deliver(2, "next job"));
    results.wait(20_000);
    assert_eq!(results.client_got(), NOTHING);
}

#[test]
fn a_workers_own_channel_is_not_refused_even_after_its_last_job() {
    let mut worker = sidecar().consuming().confirming();
    worker.broker(&deliver(1, "job"));
    let mut worker = worker.forget();
    let alarm = worker.alarm();
    worker.client(&ack(1));
    worker.wait(5000);
    worker.client(&publish("result"));
    worker.wait(20_000);
    drop(alarm);
    worker.wait(1);
    assert_eq!(worker.client_got(), NOTHING);
    assert_eq!(worker.broker_got(), ["Ack 1", "Publish result"]);
}

#[test]
fn an_app_whose_jobs_end_unseen_is_not_refused_until_its_consumer_has_gone() {
    let without_acks = |sidecar: &Script| sidecar.beside().consuming_without_acks();
    let celery = |sidecar: &Script| {
        let mut worker = sidecar.reconnect();
        worker.broker(&delivery(1, false, TableBuilder::default().text("task", "charge").table(), "job"));
        worker.client(&ack(1));
        worker
    };
    for start_worker in [without_acks, celery] {
        let mut results = sidecar().confirming();
        let mut worker = start_worker(&results);
        let _alarm = results.alarm();
        results.wait_with(&mut worker, 5000);
        results.client(&publish("result"));
        results.wait_with(&mut worker, 20_000);
        assert_eq!(results.client_got(), NOTHING);
        worker.lose_client();
        results.wait(60);
        assert_eq!(results.client_got(), ["Discard 1"]);
    }
}

#[test]
fn neither_a_direct_reply_nor_a_message_that_damper_holds_is_a_job() {
    let mut caller =
        Script::new(|settings| settings.rules.defaults.retry.mode = damper_policy::Mode::Hold).confirming();
    caller.client(&call(1, calls::consume_without_acks(DIRECT_REPLY_TO)));
    caller.broker(&basic(basic::AMQPMethod::ConsumeOk(basic::ConsumeOk { consumer_tag: "r".into() })));
    caller.broker(&delivery_to("r", 1, false, Table::default(), "reply"));
    let mut listener = caller.listener_holding(1);
    listener.client(&settle(Outcome::Requeue, 1, false));
    let mut caller = caller.forget();
    let _alarm = caller.alarm();
    caller.client(&publish("request"));
    caller.wait(1000);
    assert_eq!(listener.broker_got(), NOTHING);
    assert_eq!(caller.client_got(), ["Discard 1"]);
}

#[test]
fn a_listeners_acks_pass_a_callers_publish_on_their_connection() {
    let mut script = sidecar().consuming().with_confirms_on(2);
    script.broker(&deliver(1, "job"));
    let mut script = script.forget();
    let _alarm = script.alarm();
    script.client(&[publish_to(2, "request"), ack(1)].concat());
    assert_eq!(script.broker_got(), ["Ack 1"]);
    script.wait(1000);
    assert_eq!(script.client_got(), ["Discard 1"]);
}

#[test]
fn a_publisher_that_does_not_wait_is_buffered_and_confirmed_by_the_broker_alone() {
    for is_known in [true, false] {
        let mut script = sidecar().confirming();
        let known_alarm = is_known.then(|| script.alarm());
        script.client(&publish("a"));
        let alarm = known_alarm.unwrap_or_else(|| script.alarm());
        script.wait(900);
        script.client(&publish("b"));
        script.wait(10_000);
        script.client(&publish("c"));
        script.wait(10_000);
        drop(alarm);
        script.wait(1);
        assert_eq!(script.client_got(), NOTHING);
        assert_eq!(script.broker_got(), ["Publish a", "Publish b", "Publish c"]);
        script.broker(&settle(Ack, 3, true));
        assert_eq!(script.client_got(), ["Ack ..=3"]);
    }
}

#[test]
fn a_library_without_threads_is_buffered_from_its_first_publish_and_loses_nothing_to_a_full_buffer() {
    let sidecar = with_a_small_buffer();
    let mut script = Script::of_client(&[("product", "amqplib")], sidecar.shared, sidecar.now).confirming();
    let alarm = script.alarm();
    script.client(&publish([0; 1000]));
    script.wait(20_000);
    assert_eq!(script.client_got(), NOTHING);
    script.client(&publish("nacked"));
    assert!(script.session.reads_client());
    script.client(&publish([0; 1000]));
    assert!(!script.session.reads_client());
    assert_eq!(script.client_got(), ["Discard 2", "Discard 3"]);
    drop(alarm);
    script.wait(1);
    script.broker(&settle(Ack, 3, true));
    assert_eq!(script.broker_got(), ["Publish", "Publish nacked", "Publish"]);
    assert_eq!(script.client_got(), ["Ack 1"]);
}

#[test]
fn what_has_had_no_answer_outlives_its_client() {
    for count in [1, 3] {
        let mut script = sidecar().confirming();
        let _alarm = script.alarm();
        script.client(&publish("a").repeat(count));
        script.lose_client();
        script.broker(&close_ok(0));
        let parcels: Vec<_> = script.parcels.iter().flat_map(|parcel| describe(&parcel.frames)).collect();
        assert_eq!(parcels, vec!["Publish a"; count]);
    }
}

#[test]
fn a_publish_that_is_too_large_to_keep_is_decided_at_once() {
    for jobs in [0, 1] {
        let mut script = with_a_small_buffer().confirming();
        let _listener = script.listener_holding(jobs);
        let alarm = script.alarm();
        script.client(&publish([0; 3000]));
        drop(alarm);
        script.wait(1);
        let outcome = [script.client_got(), script.broker_got()].concat();
        assert_eq!(outcome, [if jobs > 0 { "Publish" } else { "Discard 1" }]);
    }
}

#[test]
fn a_half_sent_publish_stays_whole_through_a_shutdown() {
    let mut script = sidecar().confirming();
    let alarm = script.alarm();
    let frames = publish([0; 5000]);
    script.client(&frames[..4500]);
    script.session.shut_down(script.now);
    script.client(&frames[4500..]);
    drop(alarm);
    script.wait(1);
    assert_eq!(script.to_broker, frames);
}

#[test]
fn a_full_buffer_closes_no_channel_that_a_job_has_published_on() {
    let mut results = with_a_small_buffer();
    let mut worker = results.listener_holding(1);
    let alarm = results.alarm();
    results.client(&publish([0; 1000]));
    // The ack is read before the publish that it followed.
    worker.client(&ack(1));
    results.client(&publish("result"));
    results.wait(5000);
    results.client(&publish("read late"));
    assert_eq!(results.client_got(), NOTHING);

    let mut caller = results.beside();
    caller.client(&publish("request"));
    assert_eq!(caller.client_got(), ["ChannelClose 311"]);
    drop(alarm);
    results.wait(1);
    assert_eq!(results.broker_got(), ["Publish", "Publish result", "Publish read late"]);
}

#[test]
fn a_full_buffer_refuses_new_channels_beside_a_listener_only_while_it_is_idle() {
    let mut script = with_a_small_buffer().consuming();
    let _alarm = script.alarm();
    script.client(&[call(2, calls::open_channel()), publish_on(2, header_for(&[0; 1000]), &[0; 1000])].concat());
    script.client(&[publish_to(2, "refused"), close_ok(2)].concat());
    let mut script = script.forget();
    script.client(&[call(3, calls::open_channel()), close_ok(3)].concat());
    assert_eq!(script.client_got(), ["ChannelClose 311"]);
    script.broker(&deliver(1, "job"));
    script.client(&call(3, calls::open_channel()));
    assert_eq!(script.client_got(), ["deliver 1 job", "ChannelOpenOk"]);
}

#[test]
fn a_transaction_waits_for_a_job_and_is_refused_once_that_is_settled() {
    for is_jobs in [true, false] {
        let mut script = sidecar().transacted();
        let mut listener = script.listener_holding(1);
        let alarm = script.alarm();
        script.client(&[publish("a"), publish("b"), call(1, calls::commit())].concat());
        script.wait_with(&mut listener, 5000);
        assert_eq!(script.client_got(), NOTHING);
        if is_jobs {
            drop(alarm);
            script.wait(1);
            assert_eq!(script.broker_got(), ["Publish a", "Publish b", "TxCommit"]);
        } else {
            listener.client(&ack(1));
            script.wait(60);
            script.client(&close_ok(1));
            assert_eq!(script.client_got(), ["ChannelClose 311"]);
            assert_eq!(script.broker_got(), ["ChannelClose 200"]);
        }
    }
}

fn spring_with_two_channels() -> Script {
    let sidecar = sidecar();
    Script::of_client(&JAVA, sidecar.shared, sidecar.now).confirming().with_confirms_on(2)
}

#[test]
fn a_client_that_may_switch_channels_is_nacked_and_still_delivered() {
    let mut script = spring_with_two_channels();
    let alarm = script.alarm();
    for (channel, body) in [(2, "a"), (1, "b"), (2, "c"), (1, "d")] {
        script.client(&publish_to(channel, body));
        script.wait(700);
    }
    assert_eq!(script.client_got(), ["Discard 1", "Discard 1", "Discard 2"]);
    drop(alarm);
    script.wait(100);
    assert_eq!(script.broker_got(), ["Publish a", "Publish b", "Publish c", "Publish d"]);
    script.broker(&settle(Ack, 2, true));
    assert_eq!(script.client_got(), ["Ack 2"]);
}

#[test]
fn such_a_clients_listener_loses_nothing_among_request_threads() {
    let mut script = spring_with_two_channels();
    let alarm = script.alarm();
    script.client(&publish_to(1, "request"));
    script.wait(1005);
    let mut listener = script.listener_holding(1);
    script.client(&publish_to(2, "result"));
    listener.client(&ack(1));
    script.wait(1000);
    drop(alarm);
    script.wait(1);
    assert_eq!(script.broker_got(), ["Publish request", "Publish result"]);
}

#[test]
fn at_a_full_buffer_such_a_client_is_treated_as_one_without_confirms() {
    for jobs in [0, 1] {
        let sidecar = with_a_small_buffer();
        let mut script = Script::of_client(&JAVA, sidecar.shared, sidecar.now).confirming();
        let alarm = script.alarm();
        script.client(&publish([0; 1000]));
        script.wait(1500);
        assert_eq!(script.client_got(), ["Discard 1"]);
        let _listener = script.listener_holding(jobs);
        script.client(&publish("next"));
        assert_eq!(script.client_got(), if jobs == 0 { &["ChannelClose 311"][..] } else { &NOTHING });
        drop(alarm);
        script.wait(1);
        assert_eq!(script.broker_got(), ["Publish", "Publish next"]);
    }
}

#[test]
fn an_undecided_publish_outlives_the_brokers_connection() {
    for is_alarm in [true, false] {
        for close_code in [None, Some(320), Some(505)] {
            let mut script = sidecar().consuming().with_confirms_on(2);
            let mut caller = script.beside().confirming();
            let _alarm = is_alarm.then(|| script.alarm());
            // With no alarm, this stalls the destination.
            caller.client(&publish("times out"));
            caller.wait_with(&mut script, 1100);
            script.broker(&deliver(1, "job"));
            script.session.on_reply(Reply::Probed, script.now);
            script.client(&[publish_to(2, "result"), ack(1)].concat());
            assert_eq!(script.broker_got(), ["Ack 1"]);
            match close_code {
                Some(code) => script.broker(&close(0, code, "")),
                None => script.session.on_broker_lost(script.now),
            }
            script.flush();
            assert_eq!(script.handed_over(), [["Publish result"]]);
        }
    }
}

#[test]
fn a_result_behind_a_backlog_outlives_the_brokers_connection() {
    let mut worker = sidecar().consuming();
    let mut publisher = worker.beside().confirming();
    worker.broker(&deliver(1, "job"));
    publisher.broker_reads = false;
    publisher.client(&call(2, calls::open_channel()));
    publisher.wait(100);
    publisher.client(&publish("result"));
    worker.client(&ack(1));
    publisher.session.on_broker_lost(publisher.now);
    publisher.flush();
    assert_eq!(publisher.handed_over(), [["Publish result"]]);
}

#[test]
fn a_lone_result_that_nobody_awaits_outlives_its_nack() {
    for acks_first in [true, false] {
        let mut script = sidecar().consuming().with_confirms_on(2);
        let alarm = script.alarm();
        for tag in 1..=3 {
            script.broker(&deliver(tag, "job"));
            let mut steps = [publish_to(2, "result"), ack(tag)];
            if acks_first {
                steps.reverse();
            }
            script.client(&steps.concat());
            script.wait(1600);
        }
        drop(alarm);
        script.wait(1);
        assert_eq!(script.broker_got().iter().filter(|line| *line == "Publish result").count(), 3);
    }
}

#[test]
fn a_publish_that_may_outlive_its_nack_is_forwarded_if_it_is_too_large_to_keep() {
    let sidecar = with_a_small_buffer();
    let mut script = Script::of_client(&JAVA, sidecar.shared, sidecar.now).confirming();
    let alarm = script.alarm();
    script.client(&publish([0; 3000]));
    script.wait(1100);
    assert_eq!(script.client_got(), ["Discard 1"]);
    drop(alarm);
    script.wait(1);
    assert_eq!(script.broker_got(), ["Publish"]);
}

#[test]
fn a_client_that_may_switch_channels_needs_no_slot() {
    let mut script = spring_with_two_channels();
    script.client(&publish("slow"));
    script.wait(900);
    script.broker(&ack(1));
    script.client(&[publish("takes the slot"), publish_to(2, "next")].concat());
    assert_eq!(script.broker_got(), ["Publish slow", "Publish takes the slot", "Publish next"]);
}

/// The method and the header of a publish, with none of its body.
fn announce(body_bytes: usize) -> Vec<u8> {
    Frame::all(&publish(vec![0; body_bytes])).take(2).flat_map(|frame| frame.bytes.to_vec()).collect()
}

#[test]
fn empty_body_frames_cannot_grow_an_undecided_publish_without_bound() {
    let mut script = with_a_small_buffer().confirming();
    let _alarm = script.alarm();
    script.client(&announce(10));
    let empty_body = frames(|out| put::frame(out, Kind::Body, 1, |_| {}));
    for _ in 0..1000 {
        if script.session.reads_client() {
            script.client(&empty_body);
        }
    }
    assert!(!script.session.reads_client());
    assert!(script.shared.backlog.used() < 3000);
}

#[test]
fn a_body_that_never_comes_gives_its_room_back() {
    for alarm_ends in [true, false] {
        let mut script = with_a_small_buffer().confirming();
        let mut alarm = Some(script.alarm());
        script.client(&announce(2000));
        script.wait(100);
        assert!(script.shared.backlog.is_spent());
        alarm.take_if(|_| alarm_ends);
        script.wait(if alarm_ends { 1 } else { 1000 });
        assert!(script.shared.backlog.used() < 100);
    }
}

#[test]
fn a_poll_without_acks_is_a_job_only_if_it_gets_a_message() {
    for gets_a_message in [true, false] {
        let mut caller = sidecar().confirming();
        let mut poller = caller.beside();
        poller.client(&basic(basic::AMQPMethod::Get(basic::Get { queue: "q".into(), no_ack: true })));
        if gets_a_message {
            let answer = basic::GetOk { delivery_tag: 1, ..Default::default() };
            poller.broker(&basic(basic::AMQPMethod::GetOk(answer)));
            poller.broker(&frames(|out| header_for(b"").write(out, 1)));
        } else {
            poller.broker(&basic(basic::AMQPMethod::GetEmpty(basic::GetEmpty {})));
        }
        let _alarm = caller.alarm();
        caller.client(&publish("request"));
        caller.wait(5000);
        assert_eq!(caller.client_got().is_empty(), gets_a_message);
    }
}

#[test]
fn under_everyone_a_job_and_a_publisher_that_does_not_wait_are_refused_at_once() {
    let mut script = Script::new(|settings| settings.shed.who = damper_policy::ShedWho::Everyone).confirming();
    let _worker = script.listener_holding(1);
    script.client(&publish("in flight"));
    let _alarm = script.alarm();
    script.client(&[publish("a"), publish("b")].concat());
    assert_eq!(script.client_got(), ["Discard 2", "Discard 3"]);
}
