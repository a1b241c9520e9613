//! Signal handlers. Each signal is caught from the moment that its function is called.

use std::io;

#[cfg(unix)]
use tokio::signal::unix::{SignalKind, signal};

pub fn listen_for_shutdown_signal() -> io::Result<impl Future<Output = ()>> {
    #[cfg(unix)]
    let mut interrupt = signal(SignalKind::interrupt())?;
    #[cfg(unix)]
    let mut terminate = signal(SignalKind::terminate())?;
    #[cfg(windows)]
    let mut interrupt = tokio::signal::windows::ctrl_c()?;
    #[cfg(windows)]
    let mut terminate = tokio::signal::windows::ctrl_close()?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

#[cfg(unix)]
pub fn listen_for_reload_signal() -> io::Result<tokio::signal::unix::Signal> {
    signal(SignalKind::hangup())
}

#[cfg(windows)]
pub fn listen_for_reload_signal() -> io::Result<tokio::signal::windows::CtrlBreak> {
    tokio::signal::windows::ctrl_break()
}
