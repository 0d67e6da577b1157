//! The side connection as its users see it: a client, its channels, and how far the broker has got.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;

use damper_broker::amqp::client::{BrokerInfo, Client};
use damper_broker::amqp::refusal::{self, Refusal};
use damper_broker::stored::Envelope;
use damper_broker::stored::Notice;
use damper_codec::Header;
use damper_policy::{QueueType, Time};

use super::api_questions::ApiQuestions;
use super::channels::{Channels, NoControlChannel};
pub use super::channels::{Owner, PROBE_CHANNEL};
use super::deadline::{Deadline, Progress};
use super::declare_turns::DeclareTurns;
use super::line::Line;
use super::request::{Reply, SessionId, SharedUserId};
use crate::shared::{Node, Shared};

/// Nothing more is published while this much waits for the socket.
const OUTBOX_SLACK_BYTES: usize = 1 << 20;

#[derive(PartialEq, Eq)]
pub enum State {
    /// Work waits, since nothing has gone wrong yet.
    Connecting,
    Open,
    /// Work is refused at once, for this cause.
    Down(String),
}

pub struct SideConnection {
    shared: Rc<Shared>,
    /// The index of the upstream.
    node: usize,
    client: Client,
    state: State,
    broker: BrokerInfo,
    has_refused_quorum_queues: bool,
    /// `None` until that is known.
    hears_news: Option<bool>,
    /// Not sent yet, by queue.
    news: BTreeSet<(String, Notice)>,
    signer: SharedUserId,
    progress: Progress,
    channels: Channels,
    replies: Vec<(SessionId, Reply)>,
    declare_turns: DeclareTurns,
    api_questions: ApiQuestions,
    awaiting_socket: Line,
}

impl SideConnection {
    pub fn new(shared: Rc<Shared>, node: usize, user: &[u8]) -> Self {
        Self {
            node,
            declare_turns: DeclareTurns::new(shared.clone()),
            shared,
            client: Client::default(),
            state: State::Connecting,
            broker: BrokerInfo::default(),
            has_refused_quorum_queues: false,
            hears_news: None,
            news: BTreeSet::new(),
            signer: Rc::new(RefCell::new(user.to_vec())),
            progress: Progress::default(),
            channels: Channels::default(),
            replies: Vec::new(),
            api_questions: ApiQuestions::default(),
            awaiting_socket: Line::default(),
        }
    }

    pub fn shared(&self) -> &Shared {
        &self.shared
    }

    pub fn node(&self) -> &Rc<Node> {
        &self.shared.nodes[self.node]
    }

    pub fn node_index(&self) -> usize {
        self.node
    }

    pub fn in_alarm(&self) -> bool {
        self.node().in_alarm()
    }

    pub fn client(&mut self) -> &mut Client {
        &mut self.client
    }

    pub fn unsent(&self) -> &[u8] {
        self.client.unsent()
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    pub fn is_open(&self) -> bool {
        self.state == State::Open
    }

    pub fn set_state(&mut self, state: State) {
        self.state = state;
    }

    pub fn on_connected(&mut self, node: usize, client: Client) {
        self.node = node;
        self.client = client;
    }

    pub fn on_disconnected(&mut self, state: State) {
        self.state = state;
        self.client = Client::default();
        self.hears_news = None;
        self.channels = Channels::default();
    }

    pub fn broker(&self) -> &BrokerInfo {
        &self.broker
    }

    pub fn set_broker(&mut self, broker: BrokerInfo) {
        self.broker = broker;
    }

    /// The type that is `wanted`, if the broker has it.
    pub fn queue_type(&self, wanted: QueueType) -> QueueType {
        let lacks_it = self.has_refused_quorum_queues || self.broker.lacks_quorum_queues(&self.node().address);
        if lacks_it { QueueType::Classic } else { wanted }
    }

    /// Returns whether this is the first to show that the broker has no quorum queues.
    pub fn learn_queue_types(&mut self, refusal: &Refusal) -> bool {
        let is_news = !self.has_refused_quorum_queues && refusal.is_about_quorum_queues();
        if is_news {
            tracing::warn!(broker = self.node().address, %refusal, "the broker refuses quorum queues, so damper's are classic");
        }
        self.has_refused_quorum_queues |= is_news;
        is_news
    }

    pub fn declare_turns(&mut self) -> &mut DeclareTurns {
        &mut self.declare_turns
    }

    pub fn api_questions(&mut self) -> &mut ApiQuestions {
        &mut self.api_questions
    }

    pub fn hears_news(&self) -> Option<bool> {
        self.hears_news
    }

    pub fn set_hears_news(&mut self, hears_news: bool) {
        self.hears_news = Some(hears_news);
    }

    /// A look waits at most once for each tracked queue. An answer goes out at once.
    pub fn announce(&mut self, queue: &str, notice: Notice) {
        self.news.insert((queue.to_owned(), notice));
    }

    pub fn take_news(&mut self) -> BTreeSet<(String, Notice)> {
        std::mem::take(&mut self.news)
    }

    pub fn is_past(&self, deadline: &mut Deadline, now: Time) -> bool {
        deadline.has_passed(self.progress, self.in_alarm(), now)
    }

    pub fn progress(&mut self) -> &mut Progress {
        &mut self.progress
    }

    pub fn take_channel(&mut self, owner: Owner) -> Option<u16> {
        self.channels.take(owner, &self.client)
    }

    pub fn free_channel(&mut self, number: u16) {
        self.channels.free(number);
    }

    pub fn abandon_channel(&mut self, number: u16, is_closing: bool) {
        if !is_closing {
            self.client.close(number, "damper: no answer");
        }
        self.channels.retire(number, Owner::Abandoned);
    }

    pub fn is_choked_with_abandoned_channels(&self) -> bool {
        self.channels.are_choked_with_abandoned(&self.client)
    }

    pub fn owner_of(&self, number: u16) -> Option<Owner> {
        self.channels.owner_of(number)
    }

    /// A worker that has waited for its turn to create a queue does not wait a second time.
    pub fn lend_control_channel(&mut self, key: &str, creates_queue: bool, now: Time) -> Result<u16, NoControlChannel> {
        if creates_queue {
            self.channels.lend_control_out_of_turn(key, &mut self.client, now)
        } else {
            self.channels.lend_control(key, &mut self.client, now)
        }
    }

    pub fn return_control_channel(&mut self, number: u16, reusable: bool) {
        self.channels.return_control(number, reusable, &mut self.client);
    }

    /// If not, `next_to_resume` names the worker once it may.
    pub fn may_publish(&mut self, key: &str) -> bool {
        let may = self.unsent().len() < OUTBOX_SLACK_BYTES;
        if !may {
            self.awaiting_socket.join(key);
        }
        may
    }

    pub fn can_resume_publishing(&self) -> bool {
        !self.awaiting_socket.is_empty() && self.unsent().len() < OUTBOX_SLACK_BYTES
    }

    /// A worker that was turned away, and can now have the socket or a control channel.
    pub fn next_to_resume(&mut self, now: Time) -> Option<Rc<str>> {
        if self.can_resume_publishing() {
            return self.awaiting_socket.take_first();
        }
        self.channels.next_caller(&self.client, now)
    }

    pub fn reply(&mut self, session: SessionId, reply: Reply) {
        self.replies.push((session, reply));
    }

    pub fn take_replies(&mut self) -> Vec<(SessionId, Reply)> {
        std::mem::take(&mut self.replies)
    }

    pub fn signer(&self) -> &SharedUserId {
        &self.signer
    }

    /// A certificate or a token does not say which user it stands for, but the broker's refusal of another does.
    /// Returns whether this is such a refusal.
    pub fn learn_signer(&self, refusal: &Refusal) -> bool {
        let Some(user) = refusal::authenticated_user(&refusal.text) else { return false };
        *self.signer.borrow_mut() = user.into();
        true
    }

    pub fn read_envelope(&self, header: &Header<'_>) -> Option<Envelope> {
        Some(Envelope::read(header, &self.signer.borrow())?.on_steady_clock(self.shared.wall_offset()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mover::fixtures::{at, open_connection};

    #[test]
    fn a_worker_that_was_turned_away_is_resumed_once_the_socket_has_room() {
        let mut connection = open_connection();
        connection.client().out().resize(OUTBOX_SLACK_BYTES, 0);
        assert!(!connection.may_publish("q") && connection.next_to_resume(at(0)).is_none());
        connection.client().sent(1);
        assert_eq!([connection.next_to_resume(at(0)), connection.next_to_resume(at(0))], [Some("q".into()), None]);
    }
}
