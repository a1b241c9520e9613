//! The native functions that `prelude.js` uses. A script cannot reach them directly.

use std::{cell::Cell, rc::Rc, time::Duration};

use gateway_core::RawObject;
use gateway_protocol::MAX_REQUEST_DEPTH;
use rquickjs::{Ctx, Exception, Function, Object};

use super::{numbers::has_long_number, send_message};
use crate::scripts::messages::{
    EngineMessage, LOG_LINE_OVERHEAD_BYTES, MAX_LOG_BYTES, MAX_TOOL_NAME_BYTES,
};

#[derive(Default)]
pub struct Host {
    call_count: Cell<usize>,
    log_bytes: Cell<usize>,
    pub is_log_truncated: Cell<bool>,
}

impl Host {
    pub fn build_object<'js>(self: &Rc<Self>, ctx: &Ctx<'js>) -> rquickjs::Result<Object<'js>> {
        let object = Object::new(ctx.clone())?;
        let host = self.clone();
        let send_call = move |ctx: Ctx<'js>, name: String, arguments_json: String| {
            host.send_call(name, arguments_json)
                .map_err(|message| Exception::throw_message(&ctx, &message))
        };
        object.set("sendCall", Function::new(ctx.clone(), send_call)?)?;
        let host = self.clone();
        object.set("log", Function::new(ctx.clone(), move |line: String| host.send_log(line))?)?;
        let set_timer = |ms: u64| send_message(EngineMessage::SetTimer(Duration::from_millis(ms)));
        object.set("setTimer", Function::new(ctx.clone(), set_timer)?)?;
        // Text with a lone surrogate has no UTF-8 form, and takes the slow path.
        let check_numbers = |text: rquickjs::String<'js>| {
            text.to_string().map_or(true, |text| has_long_number(&text))
        };
        object.set("hasLongNumber", Function::new(ctx.clone(), check_numbers)?)?;
        Ok(object)
    }

    /// Returns the index of the call.
    fn send_call(&self, name: String, arguments_json: String) -> Result<usize, String> {
        if name.len() > MAX_TOOL_NAME_BYTES {
            return Err(format!("`name` exceeds {MAX_TOOL_NAME_BYTES} bytes"));
        }
        let arguments = RawObject::parse(arguments_json, MAX_REQUEST_DEPTH)
            .map_err(|error| format!("`arguments` is invalid: {error}"))?;
        send_message(EngineMessage::Call { name, arguments });
        Ok(self.call_count.replace(self.call_count.get() + 1))
    }

    fn send_log(&self, mut line: String) {
        let used_bytes = self.log_bytes.get() + LOG_LINE_OVERHEAD_BYTES;
        if self.is_log_truncated.get() || used_bytes > MAX_LOG_BYTES {
            return self.is_log_truncated.set(true);
        }
        let end = line.floor_char_boundary(MAX_LOG_BYTES - used_bytes);
        self.is_log_truncated.set(end < line.len());
        line.truncate(end);
        self.log_bytes.set(used_bytes + end);
        send_message(EngineMessage::Log(line));
    }
}
