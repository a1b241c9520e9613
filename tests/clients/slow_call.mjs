// A client with a 5 s timeout gets the results of 30 s calls, and passes no waitMs.
// Usage: KEY=… node slow_call.mjs URL CLIENT

import assert from "node:assert/strict";

import { connect, parseTaskHandle, getText } from "./connect.mjs";

const { client, call } = await connect(...process.argv.slice(2));
const requestOptions = { timeout: 5000 };
// From here on the client checks results against what is listed.
await client.listTools();

async function callAndWait(name, args) {
  let result = await call(name, args, requestOptions);
  const handle = parseTaskHandle(getText(result));
  assert.ok(handle);
  let timeouts = 0;
  while (parseTaskHandle(getText(result))) {
    // The client retries, as a model would. The gateway learns from the first timeout.
    result = await call("async_get_task_result", handle, requestOptions).catch((error) => {
      assert.ok(/timed out/i.test(error.message) && ++timeouts === 1, error);
      return result;
    });
  }
  return result;
}

const structured = { content: [{ type: "text", text: "7" }], structuredContent: { n: 7 } };
const [real, strict] = await Promise.all([
  callAndWait("mcp__everything__trigger-long-running-operation", { duration: 30, steps: 10 }),
  callAndWait("mcp__mock__raw", { ms: 30000, result: structured }),
]);
assert.match(getText(real), /completed/);
assert.deepEqual(strict.structuredContent, { n: 7 });
await client.close();
