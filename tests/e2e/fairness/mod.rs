//! One user's load neither delays other users nor exhausts the gateway's memory or descriptors.

mod connections;
mod memory;
mod parameters;
mod relay_thread;
mod store;

use crate::support::*;

const MIB: usize = 1 << 20;

async fn connect_new_user(environment: &TestEnvironment, gateway: &Gateway, name: &str) -> Client {
    gateway.connect_with_key(&environment.run_checked_command(&["key", "create", name])).await
}
