//! What 500 queues behind one sidecar cost a broker of their own, on Linux. `docs/testing.md` has the command.

use std::time::{Duration, Instant};

use damper_tests::{Endpoint, PrivateBroker, Raw, bodies, eventually_within};

const QUEUES: usize = 500;
const SETTLE: Duration = Duration::from_secs(10);
const IDLE: Duration = Duration::from_secs(20);

fn consume_all(endpoint: &Endpoint, queues: &[String]) -> Raw {
    let mut worker = Raw::connect(endpoint);
    worker.qos(10);
    queues.iter().for_each(|queue| worker.consume(queue));
    worker
}

/// The broker's memory in MiB after a garbage collection, and its share of a core in percent.
fn idle_cost(broker: &PrivateBroker) -> (f64, f64) {
    let number = |code: &str| broker.ctl(&["eval", code]).trim().parse::<f64>().unwrap();
    let stat = format!("/proc/{}/stat", number("list_to_integer(os:getpid())."));
    let ticks = || -> f64 {
        std::fs::read_to_string(&stat).unwrap().split(' ').skip(13).take(2).map(|it| it.parse::<f64>().unwrap()).sum()
    };
    std::thread::sleep(SETTLE);
    let before = ticks();
    std::thread::sleep(IDLE);
    let percent = (ticks() - before) / IDLE.as_secs_f64();
    (number("[garbage_collect(P) || P <- processes()], erlang:memory(total).") / f64::from(1 << 20), percent)
}

#[test]
#[ignore = "takes two minutes"]
fn of_500_queues_at_rest_and_failing_at_once() {
    let broker = PrivateBroker::start();
    let queues = bodies("q", QUEUES);
    let vhost = broker.vhost();
    queues.iter().for_each(|queue| vhost.declare(queue));
    let direct = consume_all(&vhost.direct, &queues);
    println!("direct: {:.1?} (MiB, % of a core)", idle_cost(&broker));
    direct.close();
    let damper = vhost.damper("[retry]\nbackoff = \"10m\"");
    let mut worker = consume_all(&damper.endpoint, &queues);
    println!("through damper: {:.1?}", idle_cost(&broker));
    assert_eq!(vhost.queues().len(), QUEUES);

    let mut publisher = Raw::connect(&vhost.direct);
    let start = Instant::now();
    for body in ["poison", "healthy", "healthy"] {
        queues.iter().for_each(|queue| publisher.publish(queue, body));
        for _ in 0..QUEUES {
            let delivery = worker.delivery();
            assert_eq!(delivery.body(), body);
            if body == "poison" { worker.requeue(delivery.tag()) } else { worker.ack(delivery.tag()) }
        }
        println!("each queue's {body} message was handled after {:.1?}", start.elapsed());
    }
    eventually_within(Duration::from_secs(300), "each has a wait queue", || {
        std::thread::sleep(Duration::from_secs(1));
        vhost.queues().len() == 2 * QUEUES
    });
    println!("each had a wait queue after {:.1?}", start.elapsed());
}
