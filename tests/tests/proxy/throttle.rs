//! A TCP relay that makes a broker look slow.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use damper_tests::Endpoint;

/// Small, so that the connections take turns often.
const SLOW_READ_BYTES: usize = 1 << 10;

#[derive(Default)]
struct Pace {
    connections: usize,
    /// The connections before this one share the rate.
    slowed: usize,
    bytes_a_second: f64,
    busy_until: Option<Instant>,
    closed: bool,
}

pub struct Throttle {
    /// The target's login, through this relay.
    pub endpoint: Endpoint,
    pace: Arc<Mutex<Pace>>,
}

impl Throttle {
    pub fn to(target: &Endpoint) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let pace = Arc::<Mutex<Pace>>::default();
        let throttle = Self { endpoint: target.via(listener.local_addr().unwrap().port()), pace: pace.clone() };
        let target = target.address();
        thread::spawn(move || {
            let clients = listener.incoming().flatten().take_while(|_| !pace.lock().unwrap().closed);
            for (index, client) in clients.enumerate() {
                pace.lock().unwrap().connections = index + 1;
                let client = Arc::new(client);
                let server = Arc::new(TcpStream::connect(&target).unwrap());
                for (from, to, index) in [(client.clone(), server.clone(), index), (server, client, usize::MAX)] {
                    let pace = pace.clone();
                    thread::spawn(move || pass(&from, &to, index, &pace));
                }
            }
        });
        throttle
    }

    /// The connections that are open now share this rate toward the broker. Later ones are not slowed.
    pub fn slow_down(&self, bytes_a_second: usize) {
        let mut pace = self.pace.lock().unwrap();
        pace.slowed = pace.connections;
        pace.bytes_a_second = bytes_a_second as f64;
    }

    pub fn lift(&self) {
        self.pace.lock().unwrap().slowed = 0;
    }
}

impl Drop for Throttle {
    fn drop(&mut self) {
        self.pace.lock().unwrap().closed = true;
        self.lift();
        // Wakes the thread that accepts.
        let _ = TcpStream::connect(self.endpoint.address());
    }
}

fn pass(mut from: &TcpStream, mut to: &TcpStream, index: usize, pace: &Mutex<Pace>) {
    let _ = to.set_nodelay(true);
    let mut buffer = vec![0; 64 << 10];
    while let Ok(size @ 1..) = from.read(&mut buffer) {
        let mut rest = &buffer[..size];
        while !rest.is_empty() {
            let (size, wait) = pace.lock().unwrap().turn(index, rest.len());
            sleep(wait);
            if to.write_all(rest.split_off(..size).unwrap()).is_err() {
                return;
            }
        }
    }
    let _ = to.shutdown(Shutdown::Write);
}

impl Pace {
    /// How many of the `waiting` bytes may pass, and after how long.
    fn turn(&mut self, index: usize, waiting: usize) -> (usize, Duration) {
        if index >= self.slowed {
            return (waiting, Duration::ZERO);
        }
        let now = Instant::now();
        let size = waiting.min(SLOW_READ_BYTES);
        let until =
            self.busy_until.unwrap_or(now).max(now) + Duration::from_secs_f64(size as f64 / self.bytes_a_second);
        (size, *self.busy_until.insert(until) - now)
    }
}
