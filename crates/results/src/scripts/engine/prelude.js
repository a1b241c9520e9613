// The globals of a script. This file is one function expression, which `interpreter.rs` calls with
// the functions of `host.rs`. It returns the operations with which the interpreter drives the script.
(host, config) => {
  const { parse, stringify, rawJSON } = JSON;

  // Integers beyond 2^53 are BigInt values, and are written as JSON numbers.
  const isLargeInteger = (value, source) => typeof value === "number" && !Number.isSafeInteger(value) && /^-?\d+$/.test(source);
  const parseExactly = (text, reviver) => {
    text = String(text);
    // A reviver makes parsing several times slower.
    if (!host.hasLongNumber(text)) return parse(text, reviver);
    return parse(text, function (key, value, context) {
      if (isLargeInteger(value, context.source)) value = BigInt(context.source);
      return typeof reviver === "function" ? reviver.call(this, key, value, context) : value;
    });
  };
  JSON.parse = parseExactly;

  const defineToJson = (type, convert) =>
    Object.defineProperty(type.prototype, "toJSON", {
      value() {
        return convert(this);
      },
      configurable: true,
      writable: true,
    });
  defineToJson(BigInt, (value) => rawJSON(String(value)));
  // Each of these would silently become `{}`.
  defineToJson(Map, Object.fromEntries);
  defineToJson(Set, (set) => [...set]);
  defineToJson(Error, String);
  defineToJson(Promise, () => {
    throw new TypeError("a Promise cannot be converted to JSON: use `await`, or `await Promise.all(…)` for an array");
  });

  const formatValue = (value) => (typeof value === "string" ? value : (stringify(value) ?? String(value))).toWellFormed();
  const formatLogValue = (value) => {
    try {
      return formatValue(typeof value === "object" && !(value instanceof Error) ? value : String(value));
    } catch {
      return Object.prototype.toString.call(value);
    }
  };
  const log = (...values) => host.log(values.map(formatLogValue).join(" "));
  globalThis.console = { log, info: log, warn: log, error: log, debug: log };

  const runningCalls = new Map();
  const queuedCalls = [];
  let callCount = 0;

  const startQueuedCalls = () => {
    while (queuedCalls.length > 0 && runningCalls.size < config.concurrent_calls) {
      const { name, argumentsJson, error, resolve, reject } = queuedCalls.shift();
      try {
        runningCalls.set(host.sendCall(name, argumentsJson), { name, error, resolve, reject });
      } catch (cause) {
        reject(Object.assign(error, { message: `${name}: ${cause.message}` }));
      }
    }
  };

  const call = (name, toolArguments) =>
    new Promise((resolve, reject) => {
      if (typeof name !== "string") throw new TypeError("tools.call(name, arguments): `name` must be a string");
      if (++callCount > config.max_calls) {
        throw new RangeError(`a script may make at most ${config.max_calls} calls (\`scripts.max_calls\`)`);
      }
      // Created here, so that its stack has the line of the call.
      const error = new Error();
      queuedCalls.push({ name, argumentsJson: stringify(toolArguments ?? {}) ?? "", error, resolve, reject });
      startQueuedCalls();
    });

  globalThis.tools = {
    call,
    search: (query) => call(config.search_tool_name, typeof query === "string" ? { query } : query),
  };
  globalThis.results = { get: (resultId) => call(config.read_result_tool_name, { resultId, full: true }) };

  const timers = new Map();
  let timerCount = 0;
  let requestedDeadline = Infinity;
  globalThis.setTimeout = (callback, delayMs, ...values) => {
    const deadline = performance.now() + Math.min(Math.max(Number(delayMs) || 0, 0), 2 ** 31);
    timers.set(++timerCount, { deadline, run: () => callback(...values) });
    return timerCount;
  };
  globalThis.clearTimeout = (id) => void timers.delete(id);

  const takeCall = (callIndex) => {
    const runningCall = runningCalls.get(callIndex);
    runningCalls.delete(callIndex);
    return runningCall;
  };

  return {
    formatValue,
    startQueuedCalls,
    resolveCall: (callIndex, json) => takeCall(callIndex).resolve(parseExactly(json)),
    rejectCall(callIndex, message) {
      const { name, error, reject } = takeCall(callIndex);
      reject(Object.assign(error, { name: "ToolError", message: `${name}: ${message}` }));
    },
    requestNextTimer() {
      if (timers.size === 0) return;
      const deadline = timers.values().reduce((earliest, timer) => Math.min(earliest, timer.deadline), Infinity);
      if (deadline === requestedDeadline) return;
      requestedDeadline = deadline;
      host.setTimer(Math.max(Math.ceil(deadline - performance.now()), 0));
    },
    runExpiredTimers() {
      requestedDeadline = Infinity;
      const now = performance.now();
      const expired = [...timers].filter(([, timer]) => timer.deadline <= now);
      for (const [id, timer] of expired.sort(([, a], [, b]) => a.deadline - b.deadline)) {
        if (timers.delete(id)) timer.run();
      }
    },
    getRunningCallCount: () => runningCalls.size,
    getQueuedCallCount: () => queuedCalls.length,
    getTimerCount: () => timers.size,
  };
};
