//! Frame scripts for a client that the guard is told is on another host.

use amq_protocol::protocol::{AMQPClass, connection};
use damper_codec::{Frame, Method, PROTOCOL_HEADER, Table, TableBuilder, Value, put};
use damper_host::config::ExternalFor;

use super::amqp_1_0::SASL_HEADER;
use super::rules::Refusal;
use super::*;

const AMQP_1_0_HEADER: &[u8; 8] = b"AMQP\x00\x01\x00\x00";
const AMQP_0_8_HEADER: &[u8; 8] = b"AMQP\x01\x01\x08\x00";

fn guard(client: &str, seen_by_broker: &str, external_for: ExternalFor) -> Option<LoginGuard> {
    LoginGuard::for_client(client.parse().unwrap(), seen_by_broker.parse().unwrap(), external_for)
}

fn beside_the_broker() -> LoginGuard {
    guard("192.0.2.1", "127.0.0.1", ExternalFor::Loopback).unwrap()
}

fn far_from_the_broker() -> LoginGuard {
    guard("192.0.2.1", "192.0.2.9", ExternalFor::Loopback).unwrap()
}

/// Returns the login that goes on to the broker, and what the client was sent.
async fn play(
    guard: LoginGuard,
    header: &[u8; 8],
    mut from_broker: &[u8],
    from_client: &[u8],
) -> (Result<Vec<u8>, Stopped>, Vec<u8>) {
    let mut client = tokio::io::join(from_client, Vec::new());
    let outcome = guard.check_login(header, &mut client, &mut from_broker).await;
    (outcome.map(|exchange| exchange.login), client.into_inner().1)
}

fn start(mechanisms: &str) -> Vec<u8> {
    let start = connection::Start { mechanisms: mechanisms.into(), locales: "en_US".into(), ..Default::default() };
    let mut frame = Vec::new();
    put::method(&mut frame, 0, &AMQPClass::Connection(connection::AMQPMethod::Start(start)));
    frame
}

fn start_ok(mechanism: &str, response: &[u8]) -> Vec<u8> {
    let mut frame = Vec::new();
    put::start_ok(&mut frame, Table::default(), mechanism.as_bytes(), response);
    frame
}

fn sasl_frame(body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32 + 8).to_be_bytes(), b"\x02\x01\0\0", body].concat()
}

fn sasl_offer() -> Vec<u8> {
    [&SASL_HEADER[..], &sasl_frame(b"\0\x53\x40\xc0\x14\x01\xe0\x11\x02\xa3\x05PLAIN\x08EXTERNAL")].concat()
}

fn sasl_init(mechanism: &str, response: &[u8]) -> Vec<u8> {
    let fields =
        [&[0xa3, mechanism.len() as u8], mechanism.as_bytes(), &[0xa0, response.len() as u8], response].concat();
    sasl_frame(&[&[0, 0x53, 0x41, 0xc0, fields.len() as u8 + 1, 2], &fields[..]].concat())
}

fn amqplain(kind: u8, users: &[&str]) -> Vec<u8> {
    let mut fields = TableBuilder::default();
    fields.text("PASSWORD", "guest");
    for user in users {
        fields.value("LOGIN", Value { kind, data: user.as_bytes() });
    }
    fields.table().bytes().to_vec()
}

fn logins() -> Vec<(&'static str, Vec<u8>, Option<Refusal>)> {
    vec![
        ("PLAIN", b"\0guest\0guest".to_vec(), Some(Refusal::Guest)),
        ("PLAIN", b"app\0guest\0guest".to_vec(), Some(Refusal::Guest)),
        ("PLAIN", b"xguest\0guest".to_vec(), Some(Refusal::Unreadable)),
        ("PLAIN", b"\0app\0guest".to_vec(), None),
        ("PLAIN", b"\0guests\0secret".to_vec(), None),
        ("PLAIN", b"\0\0a-token".to_vec(), None),
        ("AMQPLAIN", amqplain(b'S', &["guest"]), Some(Refusal::Guest)),
        ("AMQPLAIN", amqplain(b'x', &["guest", "app"]), Some(Refusal::Guest)),
        ("AMQPLAIN", b"\x05LOGIN?".to_vec(), Some(Refusal::Unreadable)),
        ("AMQPLAIN", amqplain(b'S', &["app"]), None),
        ("RABBIT-CR-DEMO", b"guest".to_vec(), Some(Refusal::Guest)),
        ("RABBIT-CR-DEMO", b"app".to_vec(), None),
        ("ANONYMOUS", b"app".to_vec(), Some(Refusal::Anonymous)),
        ("EXTERNAL", Vec::new(), Some(Refusal::External)),
    ]
}

#[test]
fn only_a_client_on_another_host_is_guarded() {
    for local in ["127.0.0.1", "127.8.9.1", "::1", "::ffff:127.0.0.1"] {
        assert_eq!(guard(local, "127.0.0.1", ExternalFor::Loopback), None);
        assert_eq!(guard("::ffff:192.0.2.1", local, ExternalFor::Loopback), Some(beside_the_broker()));
    }
    assert_eq!(guard("2001:db8::1", "2001:db8::9", ExternalFor::Everyone), None);
}

#[test]
fn a_broker_on_another_host_decides_about_guest_itself() {
    for (mechanism, response, _) in logins() {
        let expected = if mechanism == "EXTERNAL" { Err(Refusal::External) } else { Ok(()) };
        assert_eq!(far_from_the_broker().judge(mechanism.as_bytes(), &response), expected);
    }
}

#[tokio::test]
async fn guest_and_dampers_certificate_are_refused_with_403() {
    for header in [PROTOCOL_HEADER, AMQP_0_8_HEADER] {
        for (mechanism, response, refusal) in logins() {
            let login = start_ok(mechanism, &response);
            let (outcome, told) = play(beside_the_broker(), header, &start("PLAIN EXTERNAL AMQPLAIN"), &login).await;
            let after_offer = told.strip_prefix(&start("PLAIN AMQPLAIN")[..]).unwrap();
            let Some(refusal) = refusal else {
                assert_eq!((outcome, after_offer.len()), (Ok(login), 0), "{mechanism}");
                continue;
            };
            assert_eq!(outcome, Err(Stopped::Refused(refusal)), "{mechanism}");
            let close = Frame::all(after_offer).next().and_then(Frame::method);
            let Some(Method::ConnectionClose(close)) = close else { panic!("{close:?}") };
            assert!(close.code == 403 && close.reason().ends_with(refusal.text()), "{close}");
        }
    }
}

#[tokio::test]
async fn external_for_everyone_changes_no_byte_and_still_refuses_guest() {
    let guard = guard("192.0.2.1", "::1", ExternalFor::Everyone).unwrap();
    for (header, offer, login) in [
        (PROTOCOL_HEADER, start("PLAIN EXTERNAL"), start_ok("EXTERNAL", b"")),
        (SASL_HEADER, sasl_offer(), sasl_init("EXTERNAL", b"")),
    ] {
        assert_eq!(play(guard, header, &offer, &login).await, (Ok(login), offer));
    }
    assert_eq!(guard.judge(b"PLAIN", b"\0guest\0guest"), Err(Refusal::Guest));
}

#[tokio::test]
async fn amqp_1_0_has_the_same_logins_refused() {
    let only_plain = sasl_frame(b"\0\x53\x40\xd0\0\0\0\x17\0\0\0\x01\xf0\0\0\0\x0e\0\0\0\x01\xb3\0\0\0\x05PLAIN");
    let offer = [&SASL_HEADER[..], &only_plain].concat();
    let failure = sasl_frame(b"\0\x53\x44\xd0\0\0\0\x06\0\0\0\x01\x50\x01");
    for (mechanism, response, refusal) in logins() {
        let login = sasl_init(mechanism, &response);
        let played = play(beside_the_broker(), SASL_HEADER, &sasl_offer(), &login).await;
        let expected = match refusal {
            Some(refusal) => (Err(Stopped::Refused(refusal)), [&offer[..], &failure].concat()),
            None => (Ok(login), offer.clone()),
        };
        assert_eq!(played, expected, "{mechanism}");
    }
}

#[tokio::test]
async fn every_encoding_of_an_amqp_1_0_login_is_read_or_refused() {
    let list = b"\xc0\x16\x02\xa3\x05PLAIN\xa0\x0c\0guest\0guest";
    let wide_list = b"\xd0\0\0\0\x1f\0\0\0\x02\xb3\0\0\0\x05PLAIN\xb0\0\0\0\x0c\0guest\0guest";
    let miscounted_list = b"\xc0\x16\x01\xa3\x05PLAIN\xa0\x0c\0guest\0guest";
    let map = b"\xc1\x17\x02\xa3\x09mechanism\xa3\x09ANONYMOUS";
    let mut with_extended_header = sasl_frame(&[&b"more\0\x53\x41"[..], list].concat());
    with_extended_header[4] = 3;
    for (login, refusal) in [
        (sasl_frame(&[&b"\0\x80\0\0\0\0\0\0\0\x41"[..], wide_list].concat()), Refusal::Guest),
        (sasl_frame(&[&b"\0\xa3\x13amqp:sasl-init:list"[..], miscounted_list].concat()), Refusal::Guest),
        (with_extended_header, Refusal::Guest),
        (sasl_frame(b"\0\x53\x41\xc0\x0c\x01\xa3\x09ANONYMOUS"), Refusal::Anonymous),
        (sasl_frame(&[&b"\0\x53\x41"[..], map].concat()), Refusal::Unreadable),
        (sasl_frame(b""), Refusal::Unreadable),
        (AMQP_1_0_HEADER.to_vec(), Refusal::Unreadable),
    ] {
        let (outcome, _) = play(beside_the_broker(), SASL_HEADER, &sasl_offer(), &login).await;
        assert_eq!(outcome, Err(Stopped::Refused(refusal)), "{}", login.escape_ascii());
    }
}

#[tokio::test]
async fn amqp_1_0_without_sasl_is_anonymous() {
    let refused = (Err(Stopped::Refused(Refusal::Anonymous)), SASL_HEADER.to_vec());
    assert_eq!(play(beside_the_broker(), AMQP_1_0_HEADER, b"", b"").await, refused);
    assert_eq!(play(far_from_the_broker(), AMQP_1_0_HEADER, b"", b"").await, (Ok(Vec::new()), Vec::new()));
}

#[tokio::test]
async fn amqp_1_0_logs_in_only_once() {
    let response = sasl_frame(b"\0\x53\x43\xc0\x04\x01\xa0\x01x");
    let whole = [&response[..], AMQP_1_0_HEADER].concat();
    let second_init = sasl_init("PLAIN", b"\0guest\0guest");
    for (next, expected, passed) in [
        (&AMQP_1_0_HEADER[..], Ok(()), &whole),
        (&SASL_HEADER[..], Err(Stopped::Refused(Refusal::Unreadable)), &response),
        (&second_init[..], Err(Stopped::Refused(Refusal::Unreadable)), &response),
    ] {
        let from_client = [&response[..], next, b"what follows"].concat();
        let mut to_broker = Vec::new();
        let checked = Exchange { offer: Vec::new(), login: Vec::new() };
        let outcome = checked.pass_login(SASL_HEADER, &mut &from_client[..], &mut to_broker).await;
        assert_eq!((outcome, &to_broker), (expected, passed));
    }
}

#[tokio::test]
async fn a_broker_that_wants_another_version_says_so_itself() {
    for header in [SASL_HEADER, AMQP_0_8_HEADER] {
        let played = play(beside_the_broker(), header, PROTOCOL_HEADER, b"").await;
        assert_eq!(played, (Err(Stopped::Ended), PROTOCOL_HEADER.to_vec()));
    }
}

#[tokio::test]
async fn a_login_that_is_cut_short_or_damaged_never_passes_with_guest_in_it() {
    for (header, offer, login) in [
        (PROTOCOL_HEADER, start("PLAIN"), start_ok("PLAIN", b"\0guest\0guest")),
        (SASL_HEADER, sasl_offer(), sasl_init("PLAIN", b"\0guest\0guest")),
    ] {
        for at in 0..login.len() {
            assert_eq!(play(beside_the_broker(), header, &offer, &login[..at]).await.0, Err(Stopped::Ended));
            for byte in [0, 1, 0x7f, 0xff] {
                let mut damaged = login.clone();
                damaged[at] = byte;
                let passed = play(beside_the_broker(), header, &offer, &damaged).await.0.unwrap_or_default();
                let has = |part: &[u8]| passed.windows(part.len()).any(|window| window == part);
                assert!(!(has(b"\x05PLAIN") && has(b"\0guest\0")), "{}", passed.escape_ascii());
            }
        }
    }
}
