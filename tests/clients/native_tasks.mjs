// The official tasks package follows a native task, of a tool that its server runs only as a task too.
// Usage: KEY=… node native_tasks.mjs URL CLIENT

import assert from "node:assert/strict";

import { createTaskSessionFromClient, resultFromTaskOutcome } from "@modelcontextprotocol/ext-tasks/client";

import { connect, getText } from "./connect.mjs";

const [url, kind] = process.argv.slice(2);
const { client } = await connect(url, kind);

// In modern mode the package leaves sending to its host.
async function rawDispatch({ method, params }) {
  const name = params.name ?? params.taskId;
  const headers = {
    Authorization: `Bearer ${process.env.KEY}`,
    "Content-Type": "application/json",
    Accept: "application/json, text/event-stream",
    "MCP-Protocol-Version": "2026-07-28",
    "Mcp-Method": method,
    ...(name && { "Mcp-Name": name }),
  };
  const body = JSON.stringify({ jsonrpc: "2.0", id: 1, method, params });
  const answer = await (await fetch(url, { method: "POST", headers, body })).text();
  const { result, error } = JSON.parse(answer.trim().split("\n").at(-1).replace(/^data: /, ""));
  return error ? { kind: "error", error } : { kind: "result", result };
}

const v2RequestFraming = { protocolVersion: "2026-07-28", clientInfo: { name: "tasks", version: "1" }, clientCapabilities: {} };
const modern = kind === "2.x-modern" ? { rawDispatch, v2RequestFraming } : {};
const session = createTaskSessionFromClient(client, { endpointId: "gateway", ...modern });
for (const [name, args, expected] of [
  ["trigger-long-running-operation", { duration: 6, steps: 3 }, /completed/],
  ["simulate-research-query", { topic: "tea" }, /Research Report/],
]) {
  const execution = await session.callTool(`mcp__everything__${name}`, args, { task: { preference: "prefer" } });
  assert.ok(execution.kind === "task" || name === "simulate-research-query", execution.kind);
  assert.match(getText(resultFromTaskOutcome((await execution.settle()).outcome)), expected);
}
await session.close();
await client.close();
