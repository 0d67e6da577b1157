//! The `damper` binary between real clients and a real broker. One test binary, so that it is linked once.

mod admin;
mod alarms;
mod buffering;
mod cluster;
mod harness;
mod lifecycle;
mod limits;
mod load;
mod logins;
mod observe;
mod publishers;
mod relay;
mod retries;
mod shedding;
mod soak;
mod throttle;
mod tls;
mod trace;
mod upstreams;
