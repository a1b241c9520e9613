//! Small utilities that every other crate may use. It knows nothing of the product.

mod address;
mod blocking;
mod files;
mod hash;
mod secret;
pub mod time;

pub use address::is_public_address;
pub use blocking::{run_blocking, unwrap_join_result};
pub use files::{create_private_dir, create_private_file};
pub use hash::{FastHashBuilder, compute_sha256, compute_sha256_hex, generate_random_hex};
pub use secret::{REDACTION_PLACEHOLDER, Secret};
