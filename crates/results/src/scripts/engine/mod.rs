//! The engine: the child process that confines itself, and runs one script in QuickJS.

mod errors;
mod host;
mod interpreter;
mod numbers;

use std::{
    io::{self, BufRead, Write},
    process::exit,
    thread,
};

use gateway_sandbox::worker::{self, WorkerLimits};

use super::messages::{ENGINE_PROCESS_NAME, EngineConfig, EngineMessage, ScriptOutcome};

/// QuickJS throws at half of it. The main thread's stack size depends on the system.
const STACK_BYTES: usize = 8 << 20;
/// The factor by which the process may exceed the JavaScript heap's limit, which does not count
/// fragmentation or messages.
const PROCESS_MEMORY_FACTOR: u64 = 2;

/// Call it at the start of `main`. In a process that was started as an engine, it does not return.
pub fn run_engine_if_requested() {
    if worker::initialize_if_worker(ENGINE_PROCESS_NAME) {
        let builder = thread::Builder::new().name(ENGINE_PROCESS_NAME.into());
        let _ = builder.stack_size(STACK_BYTES).spawn(run_engine).map(|thread| thread.join());
        // `run_engine` ends the process unless it panics.
        exit(1);
    }
}

fn run_engine() {
    let config: EngineConfig =
        serde_json::from_slice(&read_line()).expect("the first line is the config");
    match confine_process(&config) {
        Ok(()) => interpreter::run_script(&config),
        Err(error) => exit_with_outcome(ScriptOutcome::from_error(error)),
    }
}

fn confine_process(config: &EngineConfig) -> Result<(), String> {
    // The interpreter stops a script at `cpu_ms`, except inside some built-in functions.
    let limits = WorkerLimits {
        cpu_seconds: config.cpu_ms.div_ceil(1000) + 1,
        memory_bytes: (config.max_memory_bytes as u64).saturating_mul(PROCESS_MEMORY_FACTOR),
    };
    worker::limit_worker_resources(limits)
        .map_err(|error| format!("Its engine could not set its resource limits: {error}."))?;
    match worker::confine_worker() {
        Err(error) if config.requires_sandbox => Err(format!(
            "Its engine cannot be sandboxed on this system ({error}), so only admins may run \
             scripts unless the config has `sandbox = false`."
        )),
        _ => Ok(()),
    }
}

/// Ends the process if the gateway has closed the pipe.
fn read_line() -> Vec<u8> {
    let mut line = Vec::new();
    match io::stdin().lock().read_until(b'\n', &mut line) {
        Ok(_) if line.ends_with(b"\n") => line,
        _ => exit(0),
    }
}

fn send_message(message: EngineMessage) {
    if io::stdout().write_all(&message.into_line()).is_err() {
        exit(0);
    }
}

/// Exiting is faster than freeing the JavaScript heap.
fn exit_with_outcome(outcome: ScriptOutcome) -> ! {
    send_message(EngineMessage::Finished(outcome));
    exit(0)
}
