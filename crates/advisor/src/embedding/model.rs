//! Running the model: with fastembed where ONNX Runtime is present, and with rten elsewhere.
//!
//! Both use one thread, which leaves the other cores to the relay. Both take one text a run,
//! because the int8 model scales by batch, so a text's vector would depend on its neighbours.

use std::{
    env::consts::{DLL_PREFIX, DLL_SUFFIX},
    fs,
    path::Path,
    sync::Arc,
};

use anyhow::{Context, Result, anyhow};
use fastembed::{
    InitOptionsUserDefined, Pooling, TextEmbedding, TokenizerFiles, UserDefinedEmbeddingModel,
};
use ort::environment::Environment;
use parking_lot::Mutex;
use rten::{RunOptions, ThreadPool};
use rten_tensor::{NdTensor, prelude::*};
use tokenizers::{Encoding, Tokenizer, TruncationParams};

use super::files::WEIGHTS_PATH;

const MAX_INPUT_TOKENS: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum InferenceRuntime {
    OnnxRuntime,
    Rten,
}

impl InferenceRuntime {
    /// Looks for ONNX Runtime at `ORT_DYLIB_PATH`, beside the binary, and where the system keeps libraries.
    pub fn detect() -> Self {
        let configured_path = std::env::var_os("ORT_DYLIB_PATH").filter(|path| !path.is_empty());
        let library = configured_path
            .clone()
            .unwrap_or_else(|| format!("{DLL_PREFIX}onnxruntime{DLL_SUFFIX}").into());
        match ort::init_from(library) {
            Ok(_) => Self::OnnxRuntime,
            Err(error) => {
                if configured_path.is_some() {
                    tracing::warn!(%error, "ORT_DYLIB_PATH is not usable, so rten runs the model");
                }
                Self::Rten
            }
        }
    }
}

pub struct EmbeddingModel(Box<InferenceEngine>);

#[expect(clippy::large_enum_variant, reason = "there is one, and it is boxed")]
enum InferenceEngine {
    Fastembed(TextEmbedding),
    Rten { graph: rten::Model, tokenizer: Tokenizer, thread: Arc<ThreadPool> },
}

impl EmbeddingModel {
    pub fn load(directory: &Path, runtime: InferenceRuntime) -> Result<Self> {
        let read = |name: &str| fs::read(directory.join(name)).context(name.to_owned());
        let engine = match runtime {
            InferenceRuntime::OnnxRuntime => {
                let files = TokenizerFiles {
                    tokenizer_file: read("tokenizer.json")?,
                    config_file: read("config.json")?,
                    special_tokens_map_file: read("special_tokens_map.json")?,
                    tokenizer_config_file: read("tokenizer_config.json")?,
                };
                let model = UserDefinedEmbeddingModel::new(read(WEIGHTS_PATH)?, files)
                    .with_pooling(Pooling::Mean);
                let options = InitOptionsUserDefined::new()
                    .with_environment(get_onnx_environment()?)
                    .with_max_length(MAX_INPUT_TOKENS)
                    .with_intra_threads(1);
                InferenceEngine::Fastembed(TextEmbedding::try_new_from_user_defined(
                    model, options,
                )?)
            }
            InferenceRuntime::Rten => {
                let mut tokenizer =
                    Tokenizer::from_bytes(read("tokenizer.json")?).map_err(|e| anyhow!(e))?;
                let truncation =
                    TruncationParams { max_length: MAX_INPUT_TOKENS, ..Default::default() };
                tokenizer
                    .with_padding(None)
                    .with_truncation(Some(truncation))
                    .map_err(|e| anyhow!(e))?;
                let graph = rten::Model::load_file(directory.join(WEIGHTS_PATH))?;
                InferenceEngine::Rten {
                    graph,
                    tokenizer,
                    thread: Arc::new(ThreadPool::with_num_threads(1)),
                }
            }
        };
        tracing::info!(?runtime, "loaded the embedding model");
        Ok(Self(Box::new(engine)))
    }

    /// Returns a unit vector.
    pub fn embed_text(&mut self, text: &str) -> Result<Vec<f32>> {
        let vector = match &mut *self.0 {
            InferenceEngine::Fastembed(model) => {
                model.embed([text], None)?.pop().context("no vector")?
            }
            InferenceEngine::Rten { graph, tokenizer, thread } => {
                sum_token_vectors(graph, &encode_text(tokenizer, text, true)?, thread)?
            }
        };
        crate::scoring::compute_normalized_sum([(1.0, &vector[..])])
            .context("it gave an empty vector")
    }

    pub(super) fn compute_unknown_token_ratio(&self, text: &str) -> Result<f32> {
        let (InferenceEngine::Fastembed(TextEmbedding { tokenizer, .. })
        | InferenceEngine::Rten { tokenizer, .. }) = &*self.0;
        let pieces = encode_text(tokenizer, text, false)?;
        let unknown = pieces.get_tokens().iter().filter(|piece| *piece == "[UNK]").count();
        Ok(unknown as f32 / pieces.len().max(1) as f32)
    }
}

/// ONNX Runtime allows one environment in a process, however many models are loaded.
fn get_onnx_environment() -> Result<Environment> {
    static ENVIRONMENT: Mutex<Option<Environment>> = Mutex::new(None);
    let mut environment = ENVIRONMENT.lock();
    match &*environment {
        Some(environment) => Ok(environment.clone()),
        None => Ok(environment.insert(ort::init().with_telemetry(false).build()?).clone()),
    }
}

fn encode_text(tokenizer: &Tokenizer, text: &str, with_markers: bool) -> Result<Encoding> {
    tokenizer.encode(text, with_markers).map_err(|error| anyhow!(error))
}

/// Mean pooling without the division, which normalization makes unnecessary.
fn sum_token_vectors(
    graph: &rten::Model,
    encoding: &Encoding,
    thread: &Arc<ThreadPool>,
) -> Result<Vec<f32>> {
    let mut inputs = Vec::new();
    for (name, values) in [
        ("input_ids", encoding.get_ids()),
        ("attention_mask", encoding.get_attention_mask()),
        ("token_type_ids", encoding.get_type_ids()),
    ] {
        let values: Vec<i32> = values.iter().map(|value| *value as i32).collect();
        inputs.extend(
            graph
                .find_node(name)
                .map(|node| (node, NdTensor::from_data([1, values.len()], values).into())),
        );
    }
    let options = RunOptions::default().with_thread_pool(Some(thread.clone()));
    let [output] = graph.run_n(inputs, [graph.node_id("last_hidden_state")?], Some(options))?;
    let output: NdTensor<f32, 3> = output.try_into()?;
    let mut sum = vec![0.0; output.size(2)];
    for token in output.to_vec().chunks(output.size(2)) {
        sum.iter_mut().zip(token).for_each(|(sum, value)| *sum += value);
    }
    Ok(sum)
}
