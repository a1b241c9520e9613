//! The `gateway` command.

use std::process::ExitCode;

use clap::Parser;
use gateway_bin::Cli;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    #[cfg(unix)]
    gateway_sandbox::run_shim_if_requested();
    gateway_results::scripts::run_engine_if_requested();

    // ONNX Runtime starts its telemetry as it loads, before its API can be told not to.
    if let Err(error) = gateway_sandbox::set_startup_variable("ORT_DISABLE_TELEMETRY", "1") {
        eprintln!("error: could not set ORT_DISABLE_TELEMETRY: {error}");
        return ExitCode::FAILURE;
    }

    gateway_sandbox::limit_c_heap_retention();
    Cli::parse().run().unwrap_or_else(|error| {
        // A reader such as `head` closing the pipe is not a failure.
        if error
            .downcast_ref::<std::io::Error>()
            .is_some_and(|e| e.kind() == std::io::ErrorKind::BrokenPipe)
        {
            return ExitCode::SUCCESS;
        }
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}
