//! What damper costs beside HAProxy and beside no proxy. `tests/bench` builds and runs it.

mod client;
mod hop;
mod load;
mod report;
mod rig;
mod sections;
mod stand_in;
mod tls;
mod wire;

use std::num::{NonZeroU64, NonZeroUsize};

use clap::{Parser, Subcommand};

use self::hop::{Hop, Via};
use self::load::{Extent, Load};
use self::rig::Rig;
use self::sections::Section;
use self::stand_in::StandIn;

/// Measures damper, HAProxy and a direct connection in turns, and prints Markdown.
///
/// TEST_DAMPER names a binary to measure in place of a fresh release build.
#[derive(Parser)]
#[command(bin_name = "tests/bench", args_conflicts_with_subcommands = true)]
struct Arguments {
    /// All of them, unless some are named
    sections: Vec<Section>,
    /// How often each figure is measured
    #[arg(long, default_value = "3")]
    rounds: NonZeroUsize,
    /// How many times longer each measurement runs
    #[arg(long, default_value = "1", value_parser = clap::value_parser!(u32).range(1..=60))]
    stretch: u32,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Sends a fixed count of messages through one hop to the stand-in broker, for a profiler to watch
    Pump {
        #[arg(long, default_value = "100000")]
        count: NonZeroU64,
        /// Of each body, in bytes
        #[arg(long, default_value = "1024", value_parser = clap::value_parser!(u32).range(16..=1 << 20))]
        size: u32,
        #[arg(long)]
        confirms: bool,
        #[arg(long, default_value = "damper")]
        via: Via,
        /// What to run the proxy under, such as: valgrind --tool=callgrind
        #[arg(last = true)]
        profiler: Vec<String>,
    },
}

fn main() {
    // `cargo bench` adds this last. Without it, `cargo test --all-targets` is the caller.
    let mut words: Vec<_> = std::env::args_os().collect();
    if words.pop().is_none_or(|word| word != "--bench") {
        return eprintln!("The benchmark is no test. Run it with tests/bench.");
    }
    let Arguments { sections, rounds, stretch, command } = Arguments::parse_from(words);
    let rig = Rig::new(rounds.get(), stretch);
    match command {
        Some(Command::Pump { count, size, confirms, via, profiler }) => {
            let broker = StandIn::start();
            let hop = Hop::launch(via, &broker.upstream(), &[], &profiler);
            let load = Load { size: size as usize, confirms, ..Load::new(Extent::Count(count.get())) };
            let run = load.run(&hop);
            println!("{} messages, {:.0} a second, {:.2} µs of CPU each", run.healthy, run.rate(), run.cpu_micros());
        }
        None => sections::run(&sections, &rig),
    }
}
