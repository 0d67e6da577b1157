//! A plain lapin app. Its commands and output are described in `main.rs`.

use std::time::Duration;
use std::{env, process};

use futures_lite::StreamExt;
use lapin::options::{BasicNackOptions, BasicPublishOptions};
use lapin::{BasicProperties, Channel, Confirmation, Connection, ConnectionProperties};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::sleep;

type Outcome = Result<(), Box<dyn std::error::Error>>;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Outcome {
    let url = env::var("AMQP_URL")?;
    let queue = env::var("QUEUE")?;
    let arguments: Vec<_> = env::args().skip(1).collect();
    let (command, rest) = arguments.split_first().ok_or("name a command")?;
    let connection = Connection::connect(&url, ConnectionProperties::default()).await?;
    match command.as_str() {
        "send" => send(&connection, &queue, rest).await?,
        "work" => work(&connection, &queue).await?,
        _ => flood(&connection, &queue, rest == ["confirms"]).await,
    }
    Ok(connection.close(200, "OK".into()).await?)
}

async fn open(connection: &Connection, confirms: bool) -> lapin::Result<Channel> {
    let channel = connection.create_channel().await?;
    if confirms {
        channel.confirm_select(Default::default()).await?;
    }
    Ok(channel)
}

async fn publish(channel: &Channel, queue: &str, body: &str) -> lapin::Result<Confirmation> {
    let options = BasicPublishOptions::default();
    let properties = BasicProperties::default();
    channel.basic_publish("".into(), queue.into(), options, body.as_bytes(), properties).await?.await
}

async fn send(connection: &Connection, queue: &str, bodies: &[String]) -> Outcome {
    let channel = open(connection, true).await?;
    for body in bodies {
        assert!(publish(&channel, queue, body).await?.is_ack());
    }
    Ok(channel.close(200, "OK".into()).await?)
}

async fn handle(body: &str) -> Outcome {
    println!("got {body}");
    if body.starts_with("poison") {
        return Err(body.into());
    } else if body.starts_with("crash") {
        process::exit(1);
    } else if body.starts_with("slow") {
        sleep(Duration::from_millis(200)).await;
    }
    println!("done {body}");
    Ok(())
}

async fn work(connection: &Connection, queue: &str) -> Outcome {
    let mut terminate = signal(SignalKind::terminate())?;
    let channel = open(connection, false).await?;
    channel.basic_qos(10, Default::default()).await?;
    let mut consumer = channel.basic_consume(queue.into(), "".into(), Default::default(), Default::default()).await?;
    loop {
        let delivery = tokio::select! {
            biased;
            _ = terminate.recv() => break,
            next = consumer.next() => next.ok_or("the consumer was cancelled")??,
        };
        match handle(str::from_utf8(&delivery.data)?).await {
            Ok(()) => delivery.ack(Default::default()).await?,
            Err(_) => delivery.nack(BasicNackOptions { requeue: true, ..Default::default() }).await?,
        };
    }
    channel.basic_cancel(consumer.tag(), Default::default()).await?;
    Ok(channel.close(200, "OK".into()).await?)
}

async fn flood(connection: &Connection, queue: &str, confirms: bool) {
    let padding = "x".repeat(16_000);
    let mut current: Option<Channel> = None;
    for number in 0u64.. {
        sleep(Duration::from_millis(10)).await;
        let channel = match current.take() {
            Some(channel) => channel,
            None => match open(connection, confirms).await {
                Ok(channel) => channel,
                Err(error) => {
                    println!("open-failed {error}");
                    continue;
                }
            },
        };
        match publish(&channel, queue, &format!("{number} {padding}")).await {
            Ok(nack @ Confirmation::Nack(_)) => println!("publish-failed {nack:?}"),
            Ok(_) => println!("sent {number}"),
            Err(error) => println!("publish-failed {error}"),
        }
        current = channel.status().connected().then_some(channel);
    }
}
