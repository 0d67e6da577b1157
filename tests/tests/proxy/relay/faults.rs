//! Bad input from either peer ends that one connection, with a logged cause.

use std::io::{Read, Write};
use std::net::TcpListener;

use damper_codec::{Error, Header, Kind, put};
use damper_tests::{Args, Damper, Endpoint, Port, Raw, Relay, Vhost, eventually};

/// Each with the text that names it in the log.
fn bad_frames() -> Vec<(Vec<u8>, String)> {
    let mut unterminated = Args::method(60, 10).u32(0).u16(1).u8(0).frame(1);
    *unterminated.last_mut().unwrap() = 0;
    vec![
        (b"\x09\x00\x01\x00\x00\x00\x00\xce".to_vec(), Error::FrameType(9).to_string()),
        (unterminated, Error::FrameEnd.to_string()),
        (b"\x01\x00\x01\x7f\xff\xff\xf7".to_vec(), i32::MAX.to_string()),
        (Args::method(10, 50).u8(1).frame(0), Error::Truncated.to_string()),
    ]
}

#[test]
fn a_bad_frame_from_a_client_ends_only_its_connection() {
    let vhost = Vhost::fresh();
    let damper = vhost.damper("");
    let mut bystander = Raw::connect(&damper.endpoint);

    for (frame, cause) in bad_frames() {
        let mut raw = Raw::connect(&damper.endpoint);
        raw.send_bytes(&frame);
        let last_words = raw.until_end();
        assert_eq!(last_words.last().and_then(|last| last.close()).map(|close| close.0), Some(501), "{cause}");
        damper.await_log(&cause);
        bystander.qos(1);
    }
}

#[test]
fn content_out_of_order_is_a_connection_error_and_publishes_nothing() {
    let vhost = Vhost::fresh();
    let damper = vhost.damper("");
    vhost.declare("q");
    let publish = Args::method(60, 40).u16(0).short("").short("q").u8(0).frame(1);
    let mut header = Vec::new();
    let mut body = Vec::new();
    let mut two_bytes = Header::default();
    two_bytes.body_size = 2;
    two_bytes.write(&mut header, 1);
    put::frame(&mut body, Kind::Body, 1, |out| out.extend(b"three"));

    for frames in [vec![&body], vec![&header], vec![&publish, &body], vec![&publish, &header, &body]] {
        let mut raw = Raw::connect(&damper.endpoint);
        raw.send_bytes(&Vec::from_iter(frames.into_iter().flatten().copied()));
        let close = raw.receive();
        assert!(matches!((close.channel, close.close()), (0, Some((501 | 505, _)))), "{close:?}");
    }
    assert_eq!(vhost.depth("q"), 0);
}

#[test]
fn a_client_that_does_not_speak_amqp_is_told_the_protocol() {
    let vhost = Vhost::fresh();
    let damper = vhost.damper("");

    let mut socket = Raw::dial(&damper.endpoint).socket;
    socket.set_read_timeout(Some(damper_tests::PATIENCE)).unwrap();
    socket.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    let mut answer = [0; 8];
    socket.read_exact(&mut answer).unwrap();
    assert_eq!(&answer, damper_codec::PROTOCOL_HEADER);

    damper.await_log("not AMQP");
    Raw::connect(&damper.endpoint).close();
}

fn nowhere(port: u16) -> Endpoint {
    let [host, vhost, user, password] = ["127.0.0.1", "/", "app", "not-in-the-log"].map(str::to_owned);
    Endpoint { host, port, vhost, user, password }
}

#[test]
fn a_bad_frame_from_the_broker_ends_the_clients_connection() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut damper = Damper::start(&nowhere(listener.local_addr().unwrap().port()), "");
    listener.set_nonblocking(true).unwrap();

    let mut answers = bad_frames();
    answers.push((b"HTTP/1.1 400 Bad Request\r\n\r\n".to_vec(), "what the broker sent".to_owned()));
    for (answer, cause) in answers {
        let logged = damper.log().len();
        let mut client = Raw::dial(&damper.endpoint);
        client.send_bytes(damper_codec::PROTOCOL_HEADER);
        let mut broker = None;
        eventually("damper dials", || broker.insert(listener.accept()).is_ok());
        let (mut broker, _) = broker.unwrap().unwrap();
        broker.write_all(&answer).unwrap();

        assert!(client.until_end().iter().all(|incoming| incoming.close().is_some()), "{cause}");
        eventually(&format!("the log names the cause: {cause}"), || damper.log()[logged..].contains(&cause));
    }
    assert!(damper.is_running());
}

#[test]
fn an_unreachable_broker_fails_the_client_and_is_named_in_the_log() {
    let port = Port::reserve();
    let damper = Damper::start(&nowhere(port.number), "");

    assert!(damper.endpoint.connect().is_err());
    damper.await_log(&port.address());
    assert!(!damper.log().contains("not-in-the-log"));
    assert_eq!(damper.get("/healthz").0, 200);
}

#[test]
fn a_lost_broker_connection_ends_the_clients() {
    let vhost = Vhost::fresh();
    let network = Relay::to(&vhost.direct);
    let damper = Damper::start(&network.endpoint, "");
    let mut raw = Raw::connect(&damper.endpoint);

    network.cut();
    raw.until_end();
    Raw::connect(&damper.endpoint).close();
}
