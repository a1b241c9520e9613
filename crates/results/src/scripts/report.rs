//! What a script has done so far, and the tool result that reports it.

use std::{fmt::Write, sync::Arc};

use gateway_core::{CallError, CallResult, RawJson, RawObject};
use gateway_protocol::build_text_block;
use parking_lot::Mutex;

use super::messages::{MAX_LOG_BYTES, ScriptOutcome};

const MAX_ARGUMENTS_EXCERPT_CHARS: usize = 80;

#[derive(Clone, Copy, PartialEq)]
pub enum CallStatus {
    /// A call that has this status when its script ends is cancelled.
    Running,
    Succeeded,
    Failed,
    NotRun,
    Unknown,
}

pub struct CallRecord {
    pub name: String,
    pub arguments_excerpt: String,
    pub status: CallStatus,
    /// It ended after the script's function had returned.
    pub is_unawaited: bool,
}

#[derive(Default)]
pub struct ScriptReport {
    pub calls: Vec<CallRecord>,
    pub log_lines: Vec<String>,
}

/// Outlives the execution, which is dropped at its timeout.
pub type SharedReport = Arc<Mutex<ScriptReport>>;

impl CallStatus {
    pub fn from_result(result: &CallResult) -> Self {
        match result {
            Ok(result) if !result.is_true("isError") => Self::Succeeded,
            Ok(_) | Err(CallError::Rpc(_)) => Self::Failed,
            Err(CallError::NotRun(_)) => Self::NotRun,
            Err(CallError::Unknown(_)) => Self::Unknown,
        }
    }

    fn as_str(self) -> &'static str {
        match self {
            Self::Running => "cancelled, outcome unknown",
            Self::Succeeded => "succeeded",
            Self::Failed => "failed",
            Self::NotRun => "did not run",
            Self::Unknown => "outcome unknown",
        }
    }
}

impl CallRecord {
    pub fn new(name: &str, arguments: &RawObject) -> Self {
        let mut arguments_excerpt = String::new();
        for (key, value) in arguments.iter() {
            if arguments_excerpt.len() > MAX_ARGUMENTS_EXCERPT_CHARS {
                arguments_excerpt += " …";
                break;
            }
            let value = value.as_text();
            let _ = write!(arguments_excerpt, " {key:.32}={value:.MAX_ARGUMENTS_EXCERPT_CHARS$}");
        }
        Self {
            name: name.into(),
            arguments_excerpt,
            status: CallStatus::Running,
            is_unawaited: false,
        }
    }
}

impl ScriptReport {
    /// The error, the log, the return value and the notes are separate blocks, so that a returned
    /// JSON value stays parseable.
    pub fn into_result(self, outcome: ScriptOutcome) -> RawObject {
        let mut blocks = Vec::new();
        if let Some(error) = &outcome.error {
            let calls = match self.format_calls(|_| true) {
                calls if calls.is_empty() => "It made no calls.".into(),
                calls => format!("Its calls, which are not undone:{calls}"),
            };
            blocks.push(build_text_block(&format!("The script failed. {error}\n{calls}")));
        }
        if !self.log_lines.is_empty() {
            blocks.push(build_text_block(&self.log_lines.join("\n")));
        }
        if let Some(value) = &outcome.value {
            let block = RawObject::new().with_member("type", "text");
            blocks.push(block.with_member("text", value.clone()).into());
        }
        if blocks.is_empty() {
            blocks.push(build_text_block("The script ended without a `return` value or a log."));
        }
        blocks.extend(self.list_notes(&outcome).iter().map(|note| build_text_block(note)));
        RawObject::new()
            .with_member("content", RawJson::from_items(blocks))
            .with_optional_member("isError", outcome.error.is_some().then_some(true))
    }

    fn list_notes(&self, outcome: &ScriptOutcome) -> Vec<String> {
        let mut notes = Vec::new();
        let unawaited_calls = self.format_calls(|call| call.is_unawaited);
        if outcome.error.is_none() && !unawaited_calls.is_empty() {
            notes
                .push(format!("These calls were not awaited, and have finished:{unawaited_calls}"));
        }
        if outcome.queued_call_count > 0 {
            notes.push(format!("Queued calls that did not run: {}.", outcome.queued_call_count));
        }
        if outcome.pending_timer_count > 0 {
            notes.push(format!("Timers that did not run: {}.", outcome.pending_timer_count));
        }
        if outcome.is_log_truncated {
            notes.push(format!("The log was truncated at {MAX_LOG_BYTES} bytes."));
        }
        notes
    }

    /// Returns a line for each run of consecutive calls with the same tool and status.
    fn format_calls(&self, is_included: impl Fn(&CallRecord) -> bool) -> String {
        let calls: Vec<_> = (1..).zip(&self.calls).filter(|(_, call)| is_included(call)).collect();
        let runs = calls.chunk_by(|(number, call), (next_number, next)| {
            number + 1 == *next_number && call.name == next.name && call.status == next.status
        });
        let format_run = |run: &[(usize, &CallRecord)]| {
            let (number, CallRecord { name, arguments_excerpt, status, .. }) = run[0];
            let status = status.as_str();
            match run.len() {
                1 => format!("\n{number}. {name:.128}{arguments_excerpt}: {status}"),
                count => format!("\n{number}-{}. {name:.128}: {status}", number + count - 1),
            }
        };
        runs.map(format_run).collect()
    }
}
