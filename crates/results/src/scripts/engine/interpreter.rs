//! Compiles a script, and runs its event loop.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    time::{Duration, Instant},
};

use gateway_base::time::Millis;
use gateway_core::{RawJson, RawObject};
use gateway_sandbox::worker::get_process_cpu_time;
use rquickjs::{
    Context, Ctx, Exception, FromJs, Function, Object, Persistent, Promise, Runtime, Value,
    context::EvalOptions, function::IntoArgs, promise::PromiseState,
};

use super::{
    STACK_BYTES,
    errors::{self, SCRIPT_FILE_NAME},
    exit_with_outcome,
    host::Host,
    numbers::find_unsafe_literal,
    read_line, send_message,
};
use crate::{
    extract_value,
    scripts::messages::{
        EngineConfig, EngineMessage, GatewayMessage, ScriptOutcome, describe_cpu_limit,
    },
    value::{extract_text, has_binary_resource},
};

const PRELUDE_SOURCE: &str = include_str!("prelude.js");

/// The state that the runtime's callbacks share with the event loop.
struct RuntimeState {
    started_at: Instant,
    /// The time spent waiting for the gateway.
    idle_duration: Cell<Duration>,
    is_cpu_limit_exceeded: Cell<bool>,
    /// The rejected promises without a handler, oldest first.
    unhandled_rejections: RefCell<Vec<Persistent<Value<'static>>>>,
}

struct Interpreter<'js, 'a> {
    ctx: Ctx<'js>,
    config: &'a EngineConfig,
    state: &'a RuntimeState,
    /// The object that `prelude.js` returns.
    prelude: Object<'js>,
}

/// Sends the script's outcome, and ends the process.
pub fn run_script(config: &EngineConfig) -> ! {
    let state = Rc::new(RuntimeState {
        started_at: Instant::now(),
        idle_duration: Cell::default(),
        is_cpu_limit_exceeded: Cell::default(),
        unhandled_rejections: RefCell::default(),
    });
    let runtime = Runtime::new().expect("there is memory for a runtime");
    runtime.set_max_stack_size(STACK_BYTES / 2);
    let context = Context::full(&runtime).expect("there is memory for a context");
    let host = Rc::<Host>::default();
    let prelude = context.with(|ctx| {
        Persistent::save(&ctx, load_prelude(&ctx, &host, config).expect("the prelude is valid"))
    });
    install_limits(&runtime, &state, config);

    let result = context.with(|ctx| {
        let prelude = prelude.clone().restore(&ctx).expect("it is from this runtime");
        let interpreter = Interpreter { ctx: ctx.clone(), config, state: &state, prelude };
        interpreter
            .run_to_end()
            .map_err(|error| Persistent::save(&ctx, to_thrown_value(&ctx, error)))
    });
    // Describing the error needs memory. The process's own limits still apply.
    runtime.set_memory_limit(0);
    runtime.set_interrupt_handler(None);
    let outcome = context.with(|ctx| {
        let prelude = prelude.clone().restore(&ctx).expect("it is from this runtime");
        let interpreter = Interpreter { ctx, config, state: &state, prelude };
        interpreter.build_outcome(result)
    });
    exit_with_outcome(ScriptOutcome { is_log_truncated: host.is_log_truncated.get(), ..outcome })
}

fn load_prelude<'js>(
    ctx: &Ctx<'js>,
    host: &Rc<Host>,
    config: &EngineConfig,
) -> rquickjs::Result<Object<'js>> {
    let config = ctx.json_parse(RawJson::from_value(config).as_text())?;
    ctx.eval::<Function, _>(PRELUDE_SOURCE)?.call((host.build_object(ctx)?, config))
}

fn install_limits(runtime: &Runtime, state: &Rc<RuntimeState>, config: &EngineConfig) {
    runtime.set_memory_limit(config.max_memory_bytes);
    let cpu_limit = Duration::from_millis(config.cpu_ms);
    let timer_state = state.clone();
    runtime.set_interrupt_handler(Some(Box::new(move || {
        let get_busy_time = || timer_state.started_at.elapsed() - timer_state.idle_duration.get();
        let is_exceeded = get_process_cpu_time().unwrap_or_else(get_busy_time) > cpu_limit;
        timer_state.is_cpu_limit_exceeded.set(is_exceeded);
        is_exceeded
    })));
    let state = state.clone();
    runtime.set_host_promise_rejection_tracker(Some(Box::new(
        move |ctx, promise, _reason, is_handled| {
            let promise = Persistent::save(&ctx, promise);
            let mut rejections = state.unhandled_rejections.borrow_mut();
            if !is_handled {
                rejections.push(promise);
            } else if let Some(index) = rejections.iter().rposition(|other| *other == promise) {
                rejections.remove(index);
            }
        },
    )));
}

fn to_thrown_value<'js>(ctx: &Ctx<'js>, error: rquickjs::Error) -> Value<'js> {
    if !error.is_exception() {
        Exception::throw_message(ctx, &error.to_string());
    }
    ctx.catch()
}

impl<'js> Interpreter<'js, '_> {
    /// Returns the text of the return value.
    fn run_to_end(&self) -> rquickjs::Result<Option<RawJson>> {
        let function = self.compile_function(&self.config.code)?;
        self.check_integer_literals()?;
        let promise: Promise = function.call(())?;
        while self.run_pending_jobs(&promise)? {
            self.handle_next_message(promise.state() == PromiseState::Resolved)?;
        }
        let value: Value = promise.result().unwrap_or_else(|| {
            Err(Exception::throw_message(&self.ctx, "it awaits a promise that can never settle"))
        })?;
        if value.is_undefined() {
            return Ok(None);
        }
        Ok(Some(self.call_prelude::<_, String>("formatValue", (value,))?.into()))
    }

    /// The function starts on the first line of `code`, so that line numbers match.
    fn compile_function(&self, code: &str) -> rquickjs::Result<Function<'js>> {
        let mut options = EvalOptions::default();
        options.strict = false;
        options.filename = Some(SCRIPT_FILE_NAME.into());
        self.ctx.eval_with_options(format!("(async function () {{{code}\n}})"), options)
    }

    fn check_integer_literals(&self) -> rquickjs::Result<()> {
        let code = &self.config.code;
        let is_valid_code = |code: &str| {
            self.compile_function(code).inspect_err(|_| drop(self.ctx.catch())).is_ok()
        };
        let Some(range) = find_unsafe_literal(code, is_valid_code) else { return Ok(()) };
        let line_number = code[..range.start].matches('\n').count() + 1;
        let literal = &code[range];
        let message = format!(
            "the integer {literal:.64} on line {line_number} is beyond 2^53 and could be rounded. \
             Write it as the BigInt {literal:.64}n"
        );
        Err(Exception::throw_syntax(&self.ctx, &message))
    }

    /// Returns whether the script must wait for a message. After it has returned, it still waits
    /// for its calls, but not for its timers.
    fn run_pending_jobs(&self, promise: &Promise<'js>) -> rquickjs::Result<bool> {
        if let Err(error) = self.ctx.drain_jobs() {
            return Err(self.ctx.throw(error.into_value(&self.ctx)?));
        }
        if promise.state() == PromiseState::Rejected {
            return Ok(false);
        }
        self.call_prelude::<_, ()>("startQueuedCalls", ())?;
        self.call_prelude::<_, ()>("requestNextTimer", ())?;
        let is_waiting_for_timer = promise.state() == PromiseState::Pending
            && self.call_prelude::<_, u64>("getTimerCount", ())? > 0;
        Ok(is_waiting_for_timer || self.call_prelude::<_, u64>("getRunningCallCount", ())? > 0)
    }

    fn handle_next_message(&self, has_returned: bool) -> rquickjs::Result<()> {
        let waiting_since = Instant::now();
        let line = read_line();
        self.state.idle_duration.update(|duration| duration + waiting_since.elapsed());
        let message = GatewayMessage::parse(line).expect("the gateway sends valid messages");
        let GatewayMessage::Response { call_index, result } = message else {
            return self.call_prelude("runExpiredTimers", ());
        };
        if has_returned {
            send_message(EngineMessage::Unawaited { call_index });
        }
        match result.and_then(to_script_value) {
            Ok(value) => self.call_prelude("resolveCall", (call_index, value.as_text())),
            Err(message) => self.call_prelude("rejectCall", (call_index, message)),
        }
    }

    fn call_prelude<A: IntoArgs<'js>, R: FromJs<'js>>(
        &self,
        name: &str,
        arguments: A,
    ) -> rquickjs::Result<R> {
        self.prelude.get::<_, Function>(name)?.call(arguments)
    }

    fn build_outcome(
        &self,
        result: Result<Option<RawJson>, Persistent<Value<'static>>>,
    ) -> ScriptOutcome {
        let error = match &result {
            Ok(_) => self.find_unhandled_rejection().map(|error| {
                format!(
                    "A promise that it did not await was rejected. {}",
                    self.describe_error(&error)
                )
            }),
            Err(error) => {
                let error = error.clone().restore(&self.ctx).expect("it is from this runtime");
                Some(self.describe_error(&error))
            }
        };
        ScriptOutcome {
            value: result.ok().flatten(),
            error,
            queued_call_count: self.call_prelude("getQueuedCallCount", ()).unwrap_or(0),
            pending_timer_count: self.call_prelude("getTimerCount", ()).unwrap_or(0),
            is_log_truncated: false,
        }
    }

    fn find_unhandled_rejection(&self) -> Option<Value<'js>> {
        let promise = self.state.unhandled_rejections.borrow().first()?.clone();
        let promise = promise.restore(&self.ctx).ok()?.into_promise()?;
        Some(to_thrown_value(&self.ctx, promise.result::<Value>()?.err()?))
    }

    fn describe_error(&self, error: &Value<'js>) -> String {
        let config = self.config;
        let message = if self.state.is_cpu_limit_exceeded.get() {
            describe_cpu_limit(Millis(config.cpu_ms))
        } else if errors::is_out_of_memory(error) {
            let limit = config.max_memory_bytes;
            format!("It needed more than {limit} bytes of memory (`scripts.max_memory_bytes`).")
        } else {
            errors::format_thrown_value(&self.ctx, error)
        };
        let line_number = errors::find_line_number(error);
        message
            + &line_number.map_or_default(|number| errors::format_location(&config.code, number))
    }
}

/// `Err` holds the message of a tool error.
fn to_script_value(result: RawObject) -> Result<RawJson, String> {
    if !result.is_true("isError") {
        let value = extract_value(&result);
        if value.as_text() == r#""""# && has_binary_resource(&result) {
            return Err(
                "the call ran, but a script cannot read its result, which is binary data".into()
            );
        }
        return Ok(value);
    }
    let text = extract_text(&result);
    Err(if text.is_empty() { extract_value(&result).as_text().into() } else { text })
}
