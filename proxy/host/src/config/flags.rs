//! The settings that have a flag.

use std::path::PathBuf;

use super::names::PREFIX;
use super::sources::Sources;

#[derive(clap::Args)]
pub struct Flags {
    /// Read settings from this TOML file
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where apps connect [default: 127.0.0.1:5673]
    #[arg(long, value_name = "ADDR")]
    listen: Option<String>,
    /// The broker; repeat it for failover [default: amqp://127.0.0.1:5672]
    #[arg(long, value_name = "URL")]
    upstream: Vec<String>,
    /// The broker's management API, which shows a queue's policies, or `off` [default: the broker's host]
    #[arg(long, value_name = "URL")]
    management: Option<String>,
    /// Where metrics, health and the status page are served [default: 127.0.0.1:9673]
    #[arg(long, global = true, value_name = "ADDR")]
    admin: Option<String>,
    /// Change nothing, and report what damper would have done
    #[arg(long)]
    observe: bool,
    /// Print one line for each AMQP method
    #[arg(long, help_heading = "Tracing")]
    trace: bool,
    /// Trace only the queues that match, such as 'orders.*'
    #[arg(long, value_name = "PATTERN", help_heading = "Tracing")]
    trace_queue: Option<String>,
    /// Trace only these kinds of method, such as nack,reject
    #[arg(long, value_name = "KIND", help_heading = "Tracing")]
    trace_kind: Vec<String>,
    /// How trace lines are written [default: text]
    #[arg(long, value_name = "FORMAT", value_parser = ["text", "json"], help_heading = "Tracing")]
    trace_format: Option<String>,
    /// Include message bodies in the trace
    #[arg(long, help_heading = "Tracing")]
    trace_bodies: bool,
}

impl Flags {
    /// These flags, with the process's variables.
    pub fn into_sources(self) -> Sources {
        let list = |items: Vec<String>| (!items.is_empty()).then(|| items.join(","));
        let switch = |on: bool| on.then(|| true.to_string());
        // Nobody shapes a trace on the command line without wanting one.
        let shaped = self.trace_queue.is_some() || !self.trace_kind.is_empty() || self.trace_format.is_some();
        let flags = [
            ("--listen", "listen", self.listen),
            ("--upstream", "upstream", list(self.upstream)),
            ("--management", "management.url", self.management),
            ("--admin", "admin", self.admin),
            ("--observe", "observe", switch(self.observe)),
            ("--trace", "trace.enabled", switch(self.trace || self.trace_bodies || shaped)),
            ("--trace-queue", "trace.queue", self.trace_queue),
            ("--trace-kind", "trace.kinds", list(self.trace_kind)),
            ("--trace-format", "trace.format", self.trace_format),
            ("--trace-bodies", "trace.bodies", switch(self.trace_bodies)),
        ];
        let flags = flags.into_iter().filter_map(|(flag, key, value)| Some((flag, key, value?))).collect();
        let variables = std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value)));
        Sources {
            file: self.config,
            flags,
            variables: variables.filter(|(name, _)| name.starts_with(PREFIX)).collect(),
        }
    }
}
