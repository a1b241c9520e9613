//! Blocks the mock at a known point until the test releases it.

use std::fs;

use serde::{Serialize, Serializer};
use tempfile::{NamedTempFile, TempPath};

/// A file whose existence blocks each call that has it as its `gate` argument, or each start of a
/// mock that has [`Gate::to_start_option`]. The mock's other calls go on.
pub struct Gate(TempPath);

impl Gate {
    pub fn closed() -> Self {
        Self(NamedTempFile::new().unwrap().into_temp_path())
    }

    pub fn released() -> Self {
        let gate = Self::closed();
        gate.release();
        gate
    }

    pub fn close(&self) {
        fs::write(&self.0, "").unwrap();
    }

    pub fn release(&self) {
        fs::remove_file(&self.0).unwrap();
    }

    pub fn to_start_option(&self) -> String {
        format!("--start-gate {}", self.0.display())
    }

    /// Runs `call` and `condition` together, and releases the gate when `condition` completes.
    pub async fn release_after<T>(
        &self,
        call: impl Future<Output = T>,
        condition: impl Future<Output = ()>,
    ) -> T {
        let release = async {
            condition.await;
            self.release();
        };
        tokio::join!(call, release).0
    }
}

impl Serialize for Gate {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.to_path_buf().serialize(serializer)
    }
}
