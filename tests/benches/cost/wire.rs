//! Frames in and out of a socket, at little more than the cost of the system calls.

use std::cell::RefCell;
use std::pin::Pin;
use std::task::{Poll, ready};

use damper_codec::{Deframer, Error, Flow, Frame};
use tokio::io::{AsyncRead, ReadBuf};

/// RabbitMQ's default.
pub const FRAME_MAX: u32 = 128 << 10;

thread_local! {
    static BUFFER: RefCell<Vec<u8>> = RefCell::new(vec![0; 256 << 10]);
}

/// Appends a method. The fields that are not named take their defaults.
macro_rules! put_method {
    ($out:expr, $channel:expr, $class:ident($module:ident::$method:ident { $($field:ident $(: $value:expr)?),* })) => {{
        use amq_protocol::protocol::{AMQPClass, $module};
        #[allow(clippy::needless_update, reason = "only some callers name every field")]
        let method = $module::$method { $($field $(: $value)?,)* ..Default::default() };
        damper_codec::put::method($out, $channel, &AMQPClass::$class($module::AMQPMethod::$method(method)));
    }};
}
pub(crate) use put_method;

/// Reads once, and hands over each frame that is now whole. False when the socket has ended.
pub async fn read(
    socket: &mut (impl AsyncRead + Unpin),
    frames: &mut Deframer,
    mut take: impl FnMut(Frame<'_>),
) -> bool {
    std::future::poll_fn(|context| {
        BUFFER.with_borrow_mut(|buffer| {
            let mut buffer = ReadBuf::new(buffer);
            let is_open = ready!(Pin::new(&mut *socket).poll_read(context, &mut buffer)).is_ok();
            let fed = frames.feed(buffer.filled(), FRAME_MAX as usize, |frame| {
                take(frame);
                Ok::<_, Error>(Flow::Continue)
            });
            fed.expect("the peer sent something other than frames");
            Poll::Ready(is_open && !buffer.filled().is_empty())
        })
    })
    .await
}

/// Runs `work` and the tasks that it spawns on this thread alone.
pub fn on_this_thread<T>(work: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    tokio::task::LocalSet::new().block_on(&runtime, work)
}
