//! `connection.start` and `connection.start-ok`. AMQP 0-8, which RabbitMQ 3.x also speaks, has the same two.

use std::io;

use amq_protocol::protocol::AMQPSoftError;
use damper_codec::{FRAME_OVERHEAD, Frame, Method, put};
use tokio::io::{AsyncRead, AsyncWrite};

use super::exchange::{Exchange, MAX_FRAME_BYTES, Stopped, read_to_size, send};
use super::rules::{LoginGuard, Refusal};

pub async fn check_login(
    guard: LoginGuard,
    client: &mut (impl AsyncRead + AsyncWrite + Unpin),
    from_broker: &mut (impl AsyncRead + Unpin),
) -> Result<Exchange, Stopped> {
    let first = read_frame(from_broker).await?;
    let Some(offer) = edited_offer(guard, &first) else {
        // It is the header of a version that the broker prefers, or a close.
        send(client, &first).await?;
        return Err(Stopped::Ended);
    };
    send(client, &offer).await?;

    let login = read_frame(client).await?;
    let verdict = match Frame::all(&login).next().and_then(Frame::method) {
        Some(Method::StartOk { mechanism, response, .. }) => guard.judge(mechanism, response),
        _ => Err(Refusal::Unreadable),
    };
    if let Err(refusal) = verdict {
        let text = format!("ACCESS_REFUSED - damper: {}", refusal.text());
        let mut close = Vec::new();
        put::close(&mut close, 0, AMQPSoftError::ACCESSREFUSED.get_id(), &text);
        send(client, &close).await?;
        return Err(Stopped::Refused(refusal));
    }
    Ok(Exchange { offer, login })
}

/// `None` if it is no `connection.start`.
fn edited_offer(guard: LoginGuard, bytes: &[u8]) -> Option<Vec<u8>> {
    let start = Frame::all(bytes).next()?;
    let Method::Start { mechanisms, .. } = start.method()? else { return None };
    let offered: Vec<_> = mechanisms.split(|byte| *byte == b' ').filter(|name| guard.offers(name)).collect();
    let mut offer = Vec::new();
    put::start_offering(&mut offer, start, &offered.join(&b' ')).ok()?;
    Some(offer)
}

/// The next frame. Of one that is too large, or of a protocol header, only the first eight bytes.
async fn read_frame(peer: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let mut frame = Vec::new();
    read_to_size(peer, &mut frame, FRAME_OVERHEAD).await?;
    if let Ok(Some((_, size))) = Frame::announced(&frame, MAX_FRAME_BYTES) {
        read_to_size(peer, &mut frame, size).await?;
    }
    Ok(frame)
}
