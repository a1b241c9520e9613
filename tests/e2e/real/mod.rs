//! Tests against third-party software. They need a network and more programs, so they are
//! ignored by default. `.ci/run` installs their dependencies and runs them.

mod admin;
mod clients;
mod conformance;
mod container;
mod differential;
mod engines;
mod everyday;
mod files;
mod identity;
mod model;
mod nginx;
mod packages;
mod reference;
mod replicas;
mod sandbox;
mod schemas;
mod search_flood;

use std::path::{Path, PathBuf};

use crate::support::TestEnvironment;

fn get_required_env(variable: &str) -> String {
    std::env::var(variable)
        .unwrap_or_else(|_| panic!("{variable} is not set; docs/development.md says what it is"))
}

/// The model is downloaded once, by the product's own code, for all these tests.
async fn fetch_model_directory() -> PathBuf {
    static MODEL_DIRECTORY: tokio::sync::OnceCell<PathBuf> = tokio::sync::OnceCell::const_new();
    let fetch = async || {
        let source = gateway_advisor::embedding::ModelFiles::from_hub(
            Path::new(env!("CARGO_TARGET_TMPDIR")),
            Default::default(),
        );
        source.download_if_missing().await.unwrap();
        source.get_directory().to_owned()
    };
    MODEL_DIRECTORY.get_or_init(fetch).await.clone()
}

async fn create_environment_with_model(config: &str) -> TestEnvironment {
    let mut environment = TestEnvironment::new(config).await;
    environment.set_env("GATEWAY_SEARCH__EMBEDDINGS", "true");
    environment
        .set_env("GATEWAY_SEARCH__MODEL_DIR", &fetch_model_directory().await.to_string_lossy());
    environment
}
