//! Sets a variable of this process for a C library that has no other configuration.

use std::{env, io};

/// Call it at the start of `main`. Changing the environment is sound only in a process with one
/// thread. If that cannot be verified, the process replaces itself with a copy that has the
/// variable.
pub fn set_startup_variable(name: &str, value: &str) -> io::Result<()> {
    if env::var_os(name).is_some_and(|current| current == value) {
        return Ok(());
    }
    #[cfg(unix)]
    if !crate::platform::is_single_threaded() {
        use std::{os::unix::process::CommandExt, process::Command};
        let mut command = Command::new(env::current_exe()?);
        return Err(command.args(env::args_os().skip(1)).env(name, value).exec());
    }
    // SAFETY: Windows synchronizes access to the environment. On Unix this is the only thread,
    // so nothing can have started another since the check.
    #[expect(unsafe_code)]
    unsafe {
        env::set_var(name, value);
    }
    Ok(())
}
