// Connects one of the official TypeScript clients: "1.x", "2.x-legacy" or "2.x-modern".

import assert from "node:assert/strict";

import * as v2 from "@modelcontextprotocol/client";
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";

export async function connect(url, kind) {
  const info = { name: `typescript-${kind}`, version: "1" };
  const options = { requestInit: { headers: { Authorization: `Bearer ${process.env.KEY}` } } };
  if (kind === "1.x") {
    const client = new Client(info);
    await client.connect(new StreamableHTTPClientTransport(new URL(url), options));
    return { client, call: (name, args, more) => client.callTool({ name, arguments: args }, undefined, more) };
  }
  const modern = kind === "2.x-modern";
  const client = new v2.Client(info, modern ? { versionNegotiation: { mode: "auto" } } : {});
  await client.connect(new v2.StreamableHTTPClientTransport(new URL(url), options));
  assert.equal(client.getNegotiatedProtocolVersion(), modern ? "2026-07-28" : "2025-11-25");
  return { client, call: (name, args, more) => client.callTool({ name, arguments: args }, more) };
}

export function getText(result) {
  assert.ok(!result.isError, JSON.stringify(result));
  return result.content[0].text;
}

/** The arguments for async_get_task_result, if the text is a task's handle. */
export function parseTaskHandle(answer) {
  return JSON.parse(answer.match(/\{"taskId".*\}/)?.[0] ?? "null");
}
