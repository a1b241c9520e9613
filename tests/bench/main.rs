//! The benchmarks. They drive the release binary, signed in, and `docs/performance.md` has their
//! methods. They read `/proc`, so they need Linux.

mod bare;
mod cases;
#[path = "../fixture/server/mod.rs"]
mod fixture;
mod harness;

use std::{path::PathBuf, time::Duration};

use clap::Parser;

/// Otherwise the clients and the mock would spend more on large messages than any gateway does.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Parser)]
struct BenchmarkOptions {
    #[arg(value_enum, default_value = "relay")]
    benchmark: Benchmark,
    /// The mcp-proxy binary to compare with
    #[arg(long, env = "MCP_PROXY")]
    peer: Option<PathBuf>,
    /// Another build of the gateway, for `relay`, `sandbox` and `tokens` to compare with
    #[arg(long)]
    baseline: Option<PathBuf>,
    /// The directory of reference data, for `search`, `memory` and `catalogs`
    #[arg(long, env = "REFERENCE_DATA")]
    data: Option<PathBuf>,
    /// The URL of an empty PostgreSQL database, for the store of `tasks` or the data of `tokens`
    #[arg(long)]
    postgres: Option<String>,
    /// A directory on a small file system of its own, which `disk` fills
    #[arg(long)]
    small_disk: Option<PathBuf>,
    /// The length of a round, in seconds
    #[arg(long, default_value_t = 2.0)]
    seconds: f64,
    /// The length of the soak
    #[arg(long, default_value_t = 30)]
    minutes: u64,
    /// Run only the cases of `relay`, `paths` or `fairness` whose name contains this
    #[arg(long, default_value = "")]
    filter: String,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

impl BenchmarkOptions {
    fn get_round_duration(&self) -> Duration {
        Duration::from_secs_f64(self.seconds)
    }

    fn read_reference_file(&self, file: &str) -> String {
        let data = self.data.as_ref().expect("--data names the reference data");
        std::fs::read_to_string(data.join(file)).unwrap()
    }
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Benchmark {
    /// Calls per second and CPU per call, beside mcp-proxy and a bare relay
    Relay,
    /// The CPU per call of each alternative request path
    Paths,
    /// Large arguments, images and results
    Payloads,
    /// Starting, listing and searching with many servers and tools
    Catalogs,
    /// Many users, and many idle sessions
    Sessions,
    /// Making, listing and reading tasks, and what running ones cost
    Tasks,
    /// Previewing a large result, and reading parts of it
    Results,
    /// Cold starts and page loads with and without the sandbox; needs Node.js, uv and Debian's Chromium
    Sandbox,
    /// An empty script, and calls from a script beside calls from a client
    Scripts,
    /// The tokens of eight tasks on real servers; needs Node.js, uv, Chromium and PostgreSQL
    Tokens,
    /// Each command and admin page, with a long audit log
    Admin,
    /// What rules and the audit log cost, and what a flood does to another user
    Policies,
    /// Memory and start times with three real servers; needs Node.js and Debian's Chromium
    Idle,
    /// Indexing and searching many tools and servers; downloads the model
    Search,
    /// Peak memory with the token table and the model; downloads the model
    Memory,
    /// Mixed work while servers are killed and the config is edited; needs Node.js and uv
    Soak,
    /// Far more calls than the limits allow
    Overload,
    /// What one user's heaviest load of each method does to other users; downloads the model
    Fairness,
    /// What was acknowledged while the disk filled up
    Disk,
}

#[tokio::main(flavor = "current_thread")]
async fn run_benchmark(options: &BenchmarkOptions) {
    match options.benchmark {
        Benchmark::Relay => cases::relay::run_benchmark(options).await,
        Benchmark::Paths => cases::paths::run_benchmark(options).await,
        Benchmark::Payloads => cases::payloads::run_benchmark(options).await,
        Benchmark::Catalogs => cases::catalogs::run_benchmark(options).await,
        Benchmark::Sessions => cases::sessions::run_benchmark(options).await,
        Benchmark::Tasks => cases::tasks::run_benchmark(options).await,
        Benchmark::Results => cases::results::run_benchmark().await,
        Benchmark::Sandbox => cases::sandbox::run_benchmark(options).await,
        Benchmark::Scripts => cases::scripts::run_benchmark().await,
        Benchmark::Tokens => cases::tokens::run_benchmark(options).await,
        Benchmark::Admin => cases::admin::run_benchmark().await,
        Benchmark::Policies => cases::policies::run_benchmark(options).await,
        Benchmark::Idle => cases::idle::run_benchmark().await,
        Benchmark::Search => cases::search::run_benchmark(options).await,
        Benchmark::Memory => cases::memory::run_benchmark(options).await,
        Benchmark::Soak => cases::soak::run_benchmark(options).await,
        Benchmark::Overload => cases::overload::run_benchmark().await,
        Benchmark::Fairness => cases::fairness::run_benchmark(options).await,
        Benchmark::Disk => cases::disk::run_benchmark(options).await,
    }
}

fn main() {
    // The benchmark is its own upstream and bare relay, since `cargo bench` builds no examples.
    let arguments = || std::env::args().skip(1);
    match arguments().next().as_deref() {
        Some("fixture") => fixture::main(arguments()),
        Some("bare") => bare::run_relay(bare::RelayOptions::parse_from(arguments())),
        _ => run_benchmark(&BenchmarkOptions::parse()),
    }
}
