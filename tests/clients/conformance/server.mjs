// The fixture server for the official conformance suite: its command line.
// Usage: node server.mjs --era legacy|modern --transport stdio|http|sse
// With http (/mcp) or sse (/sse, legacy only), the first line of stdout is the port on 127.0.0.1.

import { parseArgs } from "node:util";

import { transportsByProtocolMode } from "./transports.mjs";

const { era, transport } = parseArgs({ options: { era: { type: "string" }, transport: { type: "string" } } }).values;
const serve = transportsByProtocolMode[era]?.[transport];
if (!serve) {
  console.error("Usage: node server.mjs --era legacy|modern --transport stdio|http|sse (sse is legacy only)");
  process.exit(2);
}
await serve();
