//! A broker that is not RabbitMQ, as a relay that changes RabbitMQ's name and words.

use amq_protocol::protocol::{AMQPClass, exchange, parse_class, queue};
use damper_codec::{Method, TableBuilder};
use damper_tests::{Answer, App, Args, Damper, QUICK, Vhost, poison_gets, run};

use crate::fixtures::command;
use crate::stand_in::rewriting;

fn as_lavinmq(method: &[u8]) -> Option<Args> {
    match Method::parse(method).ok()? {
        Method::Start { properties, .. } => {
            let mut properties = TableBuilder::keeping(properties, |key| key != b"product" && key != b"version");
            properties.text("product", "LavinMQ").text("version", "2.4.0");
            Some(Args::method(10, 10).u8(0).u8(9).long(properties.table().bytes()).long("PLAIN").long("en_US"))
        }
        Method::ChannelClose(close) if close.code != 200 => {
            let text = if close.code == 404 { "NOT_FOUND - Queue 'x' doesn't exists" } else { "refused" };
            Some(Args::method(20, 40).u16(close.code).short(text).u32(0))
        }
        _ => None,
    }
}

#[test]
fn messages_are_parked_in_classic_queues_whatever_the_brokers_words() {
    let vhost = Vhost::fresh();
    vhost.declare("q");
    let (broker, _relay) = rewriting(&vhost, as_lavinmq);
    // The queue's arguments cannot be asked for there, so by default its failures would be held.
    let sidecar = Damper::start(&broker, &format!("{QUICK}mode = \"wait\""));
    let app = App::start(&sidecar.endpoint, "q", 10, poison_gets(Answer::Requeue));
    vhost.publish("q", ["poison"]);
    assert_eq!((vhost.take("q.failed", 1).len(), app.attempts("poison")), (1, vec![3]));
    assert_eq!(["q.damper-wait", "q.failed"].map(|queue| vhost.queue_info(queue)["type"].clone()), ["classic"; 2]);
    assert_eq!(vhost.consumers("q"), 1);
}

/// LavinMQ accepts arguments that RabbitMQ refuses. This has RabbitMQ carry out each declare, by leaving them out.
fn as_lenient_lavinmq(method: &[u8]) -> Option<Args> {
    const DURABLE: u8 = 2;
    match parse_class(method).ok()?.1 {
        AMQPClass::Queue(queue::AMQPMethod::Declare(it)) if !it.passive => {
            Some(Args::method(50, 10).u16(0).short(it.queue.as_str()).u8(DURABLE).u32(0))
        }
        AMQPClass::Exchange(exchange::AMQPMethod::Declare(it)) if !it.passive => {
            Some(Args::method(40, 10).u16(0).short(it.exchange.as_str()).short(it.kind.as_str()).u8(DURABLE).u32(0))
        }
        _ => as_lavinmq(method),
    }
}

#[test]
fn check_declares_nothing_and_says_what_it_has_not_tried() {
    let vhost = Vhost::fresh();
    vhost.declare("q");
    let exchanges = vhost.names("exchanges");
    let (broker, _relay) = rewriting(&vhost, as_lenient_lavinmq);
    let output = run(&mut command(&broker, "check q")).success();
    assert!(output.contains("were not tried") && output.contains("q[.]damper-wait"), "{output}");
    assert!(!output.contains("  ok") && !output.contains("rabbitmqctl"), "{output}");
    assert!(run(&mut command(&broker, "check typo")).failure().contains("no queue 'typo'"));
    assert_eq!((vhost.names("queues"), vhost.names("exchanges")), (vec!["q".to_owned()], exchanges));
}
