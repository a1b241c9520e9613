//! The model's files: in a directory that the operator names, or downloaded once from Hugging Face.

use std::{
    io::Write,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, anyhow, bail, ensure};
use gateway_base::{compute_sha256_hex, create_private_dir, run_blocking};
use gateway_net::{build_client, create_client_builder, describe_error};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Deserialize;

const DOWNLOAD_IDLE_TIMEOUT: Duration = Duration::from_mins(1);

pub const WEIGHTS_PATH: &str = "onnx/model_quantized.onnx";

/// A repository of the Hugging Face user Xenova, at one commit.
struct PinnedModel {
    repository: &'static str,
    commit: &'static str,
    /// Each file's path, size and SHA-256. Every model has the same paths.
    files: [(&'static str, u64, &'static str); 5],
}

#[rustfmt::skip]
const ENGLISH_MODEL: PinnedModel = PinnedModel {
    repository: "all-MiniLM-L6-v2",
    commit: "751bff37182d3f1213fa05d7196b954e230abad9",
    files: [
        ("config.json", 650, "7135149f7cffa1a573466c6e4d8423ed73b62fd2332c575bf738a0d033f70df7"),
        ("special_tokens_map.json", 125, "b6d346be366a7d1d48332dbc9fdf3bf8960b5d879522b7799ddba59e76237ee3"),
        ("tokenizer_config.json", 366, "9261e7d79b44c8195c1cada2b453e55b00aeb81e907a6664974b4d7776172ab3"),
        ("tokenizer.json", 711_661, "da0e79933b9ed51798a3ae27893d3c5fa4a201126cef75586296df9b4d2c62a0"),
        (WEIGHTS_PATH, 22_972_370, "afdb6f1a0e45b715d0bb9b11772f032c399babd23bfc31fed1c170afc848bdb1"),
    ],
};

#[rustfmt::skip]
const MULTILINGUAL_MODEL: PinnedModel = PinnedModel {
    repository: "paraphrase-multilingual-MiniLM-L12-v2",
    commit: "2c4055b12046f11709e9df2c122e59ffbdc2f900",
    files: [
        ("config.json", 673, "05b570bff786faa5c4604152aa16f19f77ed6dfc31e47dd0f3dd987078693ac7"),
        ("special_tokens_map.json", 280, "06e405a36dfe4b9604f484f6a1e619af1a7f7d09e34a8555eb0b77b66318067f"),
        ("tokenizer_config.json", 496, "3f5961b9ac86288cccdb97f32fb848d6187c78e1603958c53f3ea1f296b7d8a2"),
        ("tokenizer.json", 17_082_913, "b60b6b43406a48bf3638526314f3d232d97058bc93472ff2de930d43686fa441"),
        (WEIGHTS_PATH, 118_308_126, "66fc00f5f29afcaff34092e1bdd20008ca3918265a82fb9695a551e510cc4ebc"),
    ],
};

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema, serde::Serialize))]
#[serde(rename_all = "snake_case")]
pub enum ModelName {
    #[default]
    English,
    Multilingual,
}

impl ModelName {
    /// Identifies a model by its weights, so that it is also recognized in `search.model_dir`.
    pub(crate) fn from_weights_hash(sha256: &str) -> Option<Self> {
        let mut models = [Self::English, Self::Multilingual].into_iter();
        models.find(|model| model.get_pin().files.iter().any(|(.., hash)| *hash == sha256))
    }

    fn get_pin(self) -> &'static PinnedModel {
        match self {
            Self::English => &ENGLISH_MODEL,
            Self::Multilingual => &MULTILINGUAL_MODEL,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum ModelFiles {
    /// Laid out like the repository. Nothing is downloaded.
    Directory(PathBuf),
    Hub {
        endpoint: String,
        model: ModelName,
        cache: PathBuf,
    },
}

impl ModelFiles {
    /// Honours `HF_ENDPOINT`, as Hugging Face's own clients do.
    pub fn from_hub(data_dir: &Path, model: ModelName) -> Self {
        let endpoint =
            std::env::var("HF_ENDPOINT").unwrap_or_else(|_| "https://huggingface.co".into());
        Self::Hub {
            endpoint,
            model,
            cache: data_dir.join("models").join(model.get_pin().repository),
        }
    }

    pub fn get_directory(&self) -> &Path {
        match self {
            Self::Directory(directory) | Self::Hub { cache: directory, .. } => directory,
        }
    }

    pub fn find_missing_file(&self) -> Option<&'static str> {
        ENGLISH_MODEL
            .files
            .iter()
            .map(|(path, ..)| *path)
            .find(|path| !self.get_directory().join(path).is_file())
    }

    pub async fn download_if_missing(&self) -> anyhow::Result<()> {
        let Some(missing) = self.find_missing_file() else { return Ok(()) };
        let Self::Hub { endpoint, model, cache } = self else {
            bail!("`search.model_dir` has no {missing}")
        };
        let PinnedModel { repository, commit, files } = *model.get_pin();
        tracing::info!(model = repository, "downloading the embedding model");
        // The bar draws itself only on a terminal.
        let bar = ProgressBar::new(0).with_style(ProgressStyle::with_template(
            "embedding model {bar:30} {bytes}/{total_bytes} {eta}",
        )?);
        for (path, size, sha256) in files {
            let url = format!(
                "{}/Xenova/{repository}/resolve/{commit}/{path}",
                endpoint.trim_end_matches('/')
            );
            let bytes = download_file(&url, size, &bar).await.context(path)?;
            let destination = cache.join(path);
            run_blocking(move || save_verified_file(&bytes, sha256, &destination))
                .await
                .context(path)?;
        }
        bar.finish_and_clear();
        tracing::info!("downloaded the embedding model");
        Ok(())
    }
}

async fn download_file(url: &str, size: u64, bar: &ProgressBar) -> anyhow::Result<Vec<u8>> {
    let describe = |error| anyhow!(describe_error(error));
    let client = create_client_builder()
        .connect_timeout(DOWNLOAD_IDLE_TIMEOUT)
        .read_timeout(DOWNLOAD_IDLE_TIMEOUT);
    let client = run_blocking(|| build_client(client)).await?;
    let mut response = client
        .get(url)
        .send()
        .await
        .and_then(|result| result.error_for_status())
        .map_err(describe)?;
    bar.inc_length(response.content_length().unwrap_or(size));
    let mut bytes = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(describe)? {
        ensure!((bytes.len() + chunk.len()) as u64 <= size, "it is larger than expected");
        bytes.extend_from_slice(&chunk);
        bar.inc(chunk.len() as u64);
    }
    Ok(bytes)
}

/// A file gets its final name only when it is complete and verified.
fn save_verified_file(bytes: &[u8], sha256: &str, destination: &Path) -> anyhow::Result<()> {
    ensure!(compute_sha256_hex(bytes) == sha256, "its checksum is wrong");
    let directory = destination.parent().context("the destination has no parent directory")?;
    create_private_dir(directory)?;
    let mut file = tempfile::NamedTempFile::new_in(directory)?;
    file.write_all(bytes)?;
    file.as_file().sync_all()?;
    file.persist(destination)?;
    Ok(())
}
