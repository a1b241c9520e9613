//! One file for each benchmark.

pub mod admin;
pub mod catalogs;
pub mod disk;
pub mod fairness;
pub mod idle;
pub mod memory;
pub mod overload;
pub mod paths;
pub mod payloads;
pub mod policies;
pub mod relay;
pub mod results;
pub mod sandbox;
pub mod scripts;
pub mod search;
pub mod sessions;
pub mod soak;
pub mod tasks;
pub mod tokens;
