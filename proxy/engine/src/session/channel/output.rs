//! Damper's own frames on one channel. They may go only between its messages, so they wait for one that is half sent.

use crate::session::wire::Wire;

#[derive(Default)]
pub struct Output {
    /// Each is `Some` while a message to that peer is half sent.
    for_client: Option<Vec<u8>>,
    for_broker: Option<Vec<u8>>,
}

impl Output {
    /// Where to write a frame for the client, so that it goes out as soon as it may.
    pub fn client<'a>(&'a mut self, wire: &'a mut Wire) -> &'a mut Vec<u8> {
        wire.count_own_answer();
        self.for_client.as_mut().unwrap_or_else(|| wire.to_client.tail())
    }

    /// The same for the broker.
    pub fn broker<'a>(&'a mut self, wire: &'a mut Wire) -> &'a mut Vec<u8> {
        self.for_broker.as_mut().unwrap_or_else(|| wire.to_broker.tail())
    }

    pub fn is_mid_delivery(&self) -> bool {
        self.for_client.is_some()
    }

    pub fn is_mid_publish(&self) -> bool {
        self.for_broker.is_some()
    }

    #[inline]
    pub fn begin_delivery(&mut self) {
        self.for_client.get_or_insert_default();
    }

    #[inline]
    pub fn begin_publish(&mut self) {
        self.for_broker.get_or_insert_default();
    }

    #[inline]
    pub fn end_delivery(&mut self, wire: &mut Wire) {
        if let Some(frames) = self.for_client.take()
            && !frames.is_empty()
        {
            wire.to_client.tail().extend(frames);
        }
    }

    #[inline]
    pub fn end_publish(&mut self, wire: &mut Wire) {
        if let Some(frames) = self.for_broker.take()
            && !frames.is_empty()
        {
            wire.to_broker.tail().extend(frames);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::shared::Pool;

    #[test]
    fn own_frames_wait_only_for_a_message_in_their_direction() {
        let mut output = Output::default();
        let wire = &mut Wire::new(&Pool::new(0));
        output.begin_publish();
        output.broker(wire).push(1);
        output.client(wire).push(2);
        wire.to_broker.tail().push(3);
        output.end_publish(wire);
        assert_eq!((wire.to_broker.unsent(), wire.to_client.unsent()), ([3, 1].as_slice(), [2].as_slice()));
    }
}
