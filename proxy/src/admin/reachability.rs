//! Whether each broker node can be dialled.

use std::rc::Rc;
use std::time::Duration;

use amq_protocol::protocol::constants;
use damper_codec::PROTOCOL_HEADER;
use damper_engine::shared::Node;
use damper_host::clock;
use damper_policy::Time;
use tokio::sync::watch;

use super::broker::Broker;
use super::sidecar::Sidecar;

/// However many ask, a node is dialled no more often than this.
const REDIAL_AFTER: Duration = Duration::from_secs(1);
/// A balancer accepts with no broker behind it, so a dial greets the node. The broker logs that, so it is left out for
/// this long after the node was heard.
const HEARD_FOR: Duration = Duration::from_secs(10);

/// The last dial that ended. It stands while the next one hangs, so a far broker does not pass for a dead one.
struct LastDial {
    ended_at: Time,
    failure: Option<String>,
    is_dialling: bool,
}

/// Reachability only when asked, so a sidecar that nobody watches stays silent.
pub struct Reachability {
    sidecar: Rc<dyn Sidecar>,
    /// In the order of the upstreams.
    dials: watch::Sender<Vec<LastDial>>,
}

impl Reachability {
    pub fn new(sidecar: Rc<dyn Sidecar>) -> Self {
        let untried = |node: &Rc<Node>| LastDial {
            ended_at: Time::EPOCH,
            failure: Some(format!("cannot reach the broker: {}: no answer yet", node.address)),
            is_dialling: false,
        };
        Self { dials: watch::Sender::new(sidecar.shared().nodes.iter().map(untried).collect()), sidecar }
    }

    pub async fn any(&self, timeout: Duration) -> Result<(), String> {
        self.refresh(timeout, |dial| !dial.is_dialling && dial.failure.is_none()).await;
        let failures: Option<Vec<_>> = self.dials.borrow().iter().map(|dial| dial.failure.clone()).collect();
        // A dial fails over, so one failure already names every upstream.
        failures.and_then(|failures| failures.into_iter().next()).map_or(Ok(()), Err)
    }

    pub async fn brokers(&self, timeout: Duration) -> Vec<Broker> {
        self.refresh(timeout, |_| false).await;
        self.sidecar
            .shared()
            .nodes
            .iter()
            .zip(&*self.dials.borrow())
            .map(|(node, dial)| Broker::new(node, dial.failure.as_deref(), clock::now()))
            .collect()
    }

    /// Returns once all dials have ended, one `is_enough`, or `timeout` is spent.
    async fn refresh(&self, timeout: Duration, is_enough: fn(&LastDial) -> bool) {
        self.dials.send_modify(|dials| {
            for (node, dial) in dials.iter_mut().enumerate() {
                if !dial.is_dialling && clock::now() - dial.ended_at >= REDIAL_AFTER {
                    dial.is_dialling = true;
                    tokio::task::spawn_local(redial(node, self.sidecar.clone(), self.dials.clone()));
                }
            }
        });
        let is_known =
            |dials: &Vec<LastDial>| dials.iter().any(is_enough) || dials.iter().all(|dial| !dial.is_dialling);
        let _ = tokio::time::timeout(timeout, self.dials.subscribe().wait_for(is_known)).await;
    }
}

async fn redial(node: usize, sidecar: Rc<dyn Sidecar>, dials: watch::Sender<Vec<LastDial>>) {
    let nodes = &sidecar.shared().nodes;
    let greeting: &[u8] = if clock::now() - nodes[node].heard_at() < HEARD_FOR { &[] } else { PROTOCOL_HEADER };
    let dialled = sidecar.dialer().dial_and_greet(Some(node), greeting).await.and_then(|(stream, reached, answer)| {
        match answer {
            None => {}
            Some(constants::FRAME_METHOD) => nodes[reached].note_heard(clock::now()),
            Some(_) => {
                return Err(format!(
                    "what answers at {} is no AMQP 0-9-1 broker; check its port",
                    nodes[reached].address
                ));
            }
        }
        Ok((stream, reached))
    });
    sidecar.shared().dialled(Some(node), dialled.as_ref().map(|(_, reached)| *reached), clock::now());
    let failure = match dialled {
        Ok((_, reached)) if reached == node => None,
        Ok((_, reached)) => Some(format!("the dial failed over to {}", sidecar.shared().nodes[reached].address)),
        Err(cause) => Some(cause),
    };
    dials.send_modify(|dials| dials[node] = LastDial { ended_at: clock::now(), failure, is_dialling: false });
}
