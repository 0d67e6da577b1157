//! How often a queue lets a message be handed back. A quorum queue deletes it past its delivery limit.

use amq_protocol::protocol::{AMQPClass, queue};
use amq_protocol::types::{AMQPValue, FieldTable};

use crate::commands::Result;
use crate::commands::client::Client;

/// RabbitMQ 4's default. It is assumed of RabbitMQ 3 too, where a policy may set one.
const DEFAULT_LIMIT: u64 = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeliveryLimit {
    None,
    Declared(u64),
    /// The queue has no argument for it, or the login may not ask.
    Assumed,
}

impl DeliveryLimit {
    /// `guess` is the declare that damper would make, so for damper's own queues the first call settles it.
    pub fn of(client: &mut Client, name: &str, guess: &AMQPClass) -> Result<Self> {
        let AMQPClass::Queue(queue::AMQPMethod::Declare(guess)) = guess else { return Ok(Self::Assumed) };
        let arguments = client.arguments(name, guess.arguments.clone())?;
        Ok(arguments.map_or(Self::Assumed, |arguments| Self::in_arguments(&arguments, client.major_version)))
    }

    fn in_arguments(arguments: &FieldTable, major_version: Option<u32>) -> Self {
        let arguments = arguments.inner();
        if arguments.get("x-queue-type") == Some(&AMQPValue::LongString("classic".into())) {
            return Self::None;
        }
        match arguments.get("x-delivery-limit").and_then(AMQPValue::as_long_long_int).map(u64::try_from) {
            Some(Ok(limit)) => Self::Declared(limit),
            Some(Err(_)) if major_version >= Some(4) => Self::None,
            Some(Err(_)) => Self::Declared(0),
            None => Self::Assumed,
        }
    }

    /// Whether a message has used half of its deliveries. The other half is for commands that are killed.
    pub fn is_near(self, delivery_count: u64) -> bool {
        match self {
            Self::None => false,
            Self::Declared(limit) => delivery_count >= limit / 2,
            // A message that has outlived the default proves that it does not apply.
            Self::Assumed => (DEFAULT_LIMIT / 2..=DEFAULT_LIMIT).contains(&delivery_count),
        }
    }
}
