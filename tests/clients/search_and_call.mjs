// Searches, calls and follows a task, as a model would. Usage: KEY=… node search_and_call.mjs URL CLIENT

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";

import { connect, parseTaskHandle, getText } from "./connect.mjs";

const { client, call } = await connect(...process.argv.slice(2));
assert.equal((await client.listTools()).tools.length, 5);
for (const step of JSON.parse(readFileSync(new URL("steps.json", import.meta.url)))) {
  const found = JSON.parse(getText(await call("mcp__router__search_and_activate", { query: step.query })));
  assert.ok(found.tools.some((tool) => tool.name === step.tool) && !found.incomplete, JSON.stringify(found));
  let answer = getText(await call("mcp__router__call_tool", { name: step.tool, arguments: step.arguments }));
  assert.ok(!step.slow || parseTaskHandle(answer), answer);
  while (parseTaskHandle(answer)) {
    answer = getText(await call("async_get_task_result", parseTaskHandle(answer)));
  }
  assert.ok(answer.includes(step.expect), answer);
}
await client.close();
