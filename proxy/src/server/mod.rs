//! The running proxy: its listeners, its signals, and its drain.

mod movers;
mod pump;
mod relay;
mod welcome;

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use damper_policy::Mode;
use dashmap::DashMap;
use parking_lot::RwLock;
use tokio::net::{TcpListener, TcpSocket, lookup_host};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::{Instant, sleep};

use self::movers::Movers;
use self::pump::Mailbox;
use crate::config::{Config, Sources};
use crate::mover::SessionId;
use crate::net::{Acceptor, Dialer};
use crate::shared::Shared;
use crate::{admin, clock};

const ACCEPT_BACKLOG: u32 = 4096;
const DRAIN_POLL: Duration = Duration::from_millis(20);
/// The least time for copies and buffers to reach the broker once the clients have been told to go.
const FLUSH_GETS: Duration = Duration::from_secs(5);

pub struct Server {
    /// As at the start. A reload replaces only the rules in `shared`, and what is in `reloadable`.
    pub config: Config,
    pub shared: Arc<Shared>,
    pub is_draining: AtomicBool,
    reloadable: RwLock<Reloadable>,
    /// The grace period is over.
    is_dismissing: AtomicBool,
    sessions: DashMap<SessionId, Arc<Mailbox>>,
    movers: Movers,
    last_id: AtomicU64,
}

struct Reloadable {
    dialer: Dialer,
    acceptor: Acceptor,
    login: Option<crate::login::Login>,
}

impl Reloadable {
    fn new(config: &Config) -> Result<Self, String> {
        Ok(Self { dialer: Dialer::new(config)?, acceptor: Acceptor::new(config)?, login: config.login.clone() })
    }
}

impl Server {
    pub fn dialer(&self) -> Dialer {
        self.reloadable.read().dialer.clone()
    }

    fn reload(&self, sources: &Sources) -> Result<(), String> {
        let mut config = sources.load().map_err(|error| error.to_string())?;
        config.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        let started = &self.config;
        if (&config.upstreams, config.observe) != (&started.upstreams, started.observe) {
            return Err("`upstream` and `observe` change only with a restart".to_owned());
        }
        *self.reloadable.write() = Reloadable::new(&config)?;
        self.movers.replace_login(config.login.as_ref());
        self.shared.replace_rules(std::mem::take(&mut config.rules), clock::now());
        let fixed = |c: &Config| {
            (
                c.listen.clone(),
                c.admin.clone(),
                c.service.clone(),
                c.shed,
                c.limits,
                c.log,
                c.trace.clone(),
                c.shutdown_grace,
            )
        };
        if fixed(&config) != fixed(started) {
            tracing::warn!("only rules, certificates and [login] are reloaded; the other changes need a restart");
        }
        Ok(())
    }
}

pub async fn run(sources: Sources, config: Config) -> Result<(), String> {
    let mut signals = Signals::new().map_err(|error| format!("cannot listen for signals: {error}"))?;
    // Each client takes two descriptors. If the limit cannot be raised, running out is survived.
    let _ = rlimit::increase_nofile_limit(u64::MAX);
    keep_freed_memory();
    let (admin_listener, listener) = (bind(&config.admin, "admin").await?, bind(&config.listen, "listen").await?);
    announce(&config, &listener, &admin_listener);
    let server = Arc::new(Server {
        shared: Arc::new(Shared::new(&config)),
        reloadable: RwLock::new(Reloadable::new(&config)?),
        config,
        is_draining: AtomicBool::new(false),
        is_dismissing: AtomicBool::new(false),
        sessions: DashMap::with_shard_amount(4),
        movers: Movers::default(),
        last_id: AtomicU64::new(0),
    });
    admin::start(admin_listener, server.clone())?;
    tokio::spawn(tidy(server.shared.clone()));
    let accepting = tokio::spawn(accept(listener, server.clone()));
    signals.until_stop(&server, &sources).await;
    tokio::select! {
        outcome = drain(&server, accepting) => outcome,
        () = signals.until_stop(&server, &sources) => Err("stopped at once by a second signal".to_owned()),
    }
}

/// glibc hands the top of its heap back to the kernel at once, so each large body would fault its pages in anew.
/// Freeing one untouched block makes it keep up to twice that size instead.
fn keep_freed_memory() {
    drop(std::hint::black_box(Vec::<u8>::with_capacity(8 << 20)));
}

async fn bind(address: &str, setting: &str) -> Result<TcpListener, String> {
    let bound = async {
        let address = lookup_host(address).await?.next().ok_or(std::io::ErrorKind::AddrNotAvailable)?;
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(ACCEPT_BACKLOG)
    };
    bound.await.map_err(|error| format!("cannot listen on {address}: {error}; choose another address with --{setting}"))
}

/// The first line says whether this process takes part in retries, at any log level.
fn announce(config: &Config, listener: &TcpListener, admin: &TcpListener) {
    let address = |listener: &TcpListener| listener.local_addr().map(|address| address.to_string()).unwrap_or_default();
    let upstream = config.upstreams.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
    let text = match config.rules.defaults.retry.mode {
        _ if config.observe => "observe mode: damper changes no byte, declares nothing and sheds nothing",
        Mode::Wait => "active, in wait mode: damper retries and parks this broker's messages (--observe only looks)",
        Mode::Hold => "active, in hold mode: damper retries and parks this broker's messages (--observe only looks)",
        Mode::Observe => "active, with retries only observed by default: rules and shedding still apply",
        Mode::Off => "active, with retries off by default: rules and shedding still apply",
    };
    let (listen, admin, version) = (address(listener), address(admin), env!("CARGO_PKG_VERSION"));
    match config.log.level {
        tracing::Level::ERROR => tracing::error!(listen, upstream, admin, version, "{text}"),
        tracing::Level::WARN => tracing::warn!(listen, upstream, admin, version, "{text}"),
        _ => tracing::info!(listen, upstream, admin, version, "{text}"),
    }
    config.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
}

async fn tidy(shared: Arc<Shared>) {
    loop {
        sleep(Duration::from_secs(1)).await;
        shared.tidy(clock::now());
    }
}

async fn accept(listener: TcpListener, server: Arc<Server>) {
    // Given up when descriptors run out, so that a client is turned away and not left to hang.
    let mut spare = File::open("/dev/null").ok();
    loop {
        match listener.accept().await {
            Ok((socket, _)) => welcome::begin(socket, &server),
            Err(error) => {
                drop(spare.take());
                if let Ok(Ok((socket, _))) = tokio::time::timeout(DRAIN_POLL, listener.accept()).await {
                    welcome::turn_away(socket, "descriptors", &format!("{error}; raise `ulimit -n`"), &server);
                } else {
                    sleep(DRAIN_POLL).await;
                }
                spare = File::open("/dev/null").ok();
            }
        }
    }
}

/// New clients are still taken during the grace period, since a worker may need a connection to finish.
async fn drain(server: &Server, accepting: tokio::task::JoinHandle<()>) -> Result<(), String> {
    let (connections, grace) = (|| server.shared.connections.load(Relaxed), server.config.shutdown_grace);
    server.is_draining.store(true, Relaxed);
    tracing::info!(connections = connections(), grace = %humantime::format_duration(grace), "draining; a second signal exits at once");
    wait_until(|| connections() == 0, grace).await;
    accepting.abort();
    server.is_dismissing.store(true, Relaxed);
    server.sessions.iter().for_each(|mailbox| mailbox.wake());
    wait_until(|| server.sessions.is_empty(), FLUSH_GETS).await;
    // Publishes that damper has accepted are worth a longer wait than anything else.
    let has_publishes = || server.sessions.iter().any(|mailbox| mailbox.has_unsent_publishes.load(Relaxed));
    wait_until(|| !has_publishes(), grace).await;
    if has_publishes() {
        let bytes = server.shared.backlog.used();
        return Err(format!(
            "the broker has not taken all that clients published ({bytes} bytes still buffered); raise shutdown_grace to wait longer"
        ));
    }
    server.movers.shut_down();
    wait_until(|| server.movers.are_idle(), FLUSH_GETS).await;
    tracing::info!("stopped");
    Ok(())
}

async fn wait_until(holds: impl Fn() -> bool, longest: Duration) {
    let began = Instant::now();
    while !holds() && began.elapsed() < longest {
        sleep(DRAIN_POLL).await;
    }
}

struct Signals {
    terminate: Signal,
    interrupt: Signal,
    hang_up: Signal,
}

impl Signals {
    fn new() -> std::io::Result<Self> {
        let (terminate, interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        Ok(Self { terminate, interrupt, hang_up: signal(SignalKind::hangup())? })
    }

    async fn until_stop(&mut self, server: &Server, sources: &Sources) {
        loop {
            tokio::select! {
                _ = self.terminate.recv() => return,
                _ = self.interrupt.recv() => return,
                _ = self.hang_up.recv() => {}
            }
            let outcome = match server.reload(sources) {
                Ok(()) => {
                    tracing::info!("reloaded the rules and certificates");
                    "ok"
                }
                Err(cause) => {
                    tracing::error!(cause, "the reload failed, so the old settings stay");
                    "failed"
                }
            };
            metrics::counter!("damper_reloads_total", "outcome" => outcome).increment(1);
        }
    }
}
