//! What the sections share: the real broker, and the taking of turns.

use std::cell::LazyCell;
use std::rc::Rc;
use std::time::Duration;

use damper_tests::{Port, PrivateBroker, Vhost};

use crate::hop::{Hop, Upstream, Via};
use crate::load::{Extent, Load, Run};
use crate::tls::Tls;

pub struct Rig {
    pub rounds: usize,
    stretch: u32,
    /// Started by the first section that needs it.
    pub rabbit: LazyCell<Rabbit>,
}

impl Rig {
    pub fn new(rounds: usize, stretch: u32) -> Self {
        Self { rounds, stretch, rabbit: LazyCell::new(Rabbit::start) }
    }

    pub fn load_for_millis(&self, millis: u64) -> Load {
        Load::new(Extent::Time(Duration::from_millis(millis) * self.stretch))
    }

    /// Each candidate's results, a round at a time. Who goes first rotates, so that drift favours none.
    pub fn in_turns<C: Copy, T, const N: usize>(&self, all: [C; N], mut measure: impl FnMut(C) -> T) -> [Vec<T>; N] {
        let mut results = [const { Vec::new() }; N];
        for at in (0..self.rounds).flat_map(|round| (round..round + N).map(|turn| turn % N)) {
            results[at].push(measure(all[at]));
        }
        results
    }

    /// Runs `load` through a new process of each hop.
    pub fn compare<const N: usize>(&self, hops: [Via; N], upstream: &Upstream, load: Load) -> [Vec<Run>; N] {
        self.in_turns(hops, |via| load.run(&Hop::start(via, upstream)))
    }
}

pub struct Rabbit {
    pub broker: PrivateBroker,
    tls: Rc<Tls>,
    tls_port: Port,
}

impl Rabbit {
    fn start() -> Self {
        let tls = Rc::new(Tls::new());
        let tls_port = Port::reserve();
        Self { broker: PrivateBroker::with_config(&tls.broker_settings(tls_port.number)), tls, tls_port }
    }

    /// A new vhost, and the way to it.
    pub fn vhost(&self) -> (Vhost, Upstream) {
        let vhost = self.broker.vhost();
        let upstream = Upstream { port: vhost.direct.port, vhost: vhost.name().to_owned(), tls: None };
        (vhost, upstream)
    }

    pub fn with_tls(&self, upstream: &Upstream) -> Upstream {
        Upstream { port: self.tls_port.number, tls: Some(self.tls.clone()), ..upstream.clone() }
    }
}
