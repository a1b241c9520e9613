// Signs in knowing only the URL: sign_in.mjs URL 1.x|2.x
// It prints where to send the browser, and reads where that was sent back to.

import assert from "node:assert/strict";
import { createInterface } from "node:readline/promises";

import * as v2 from "@modelcontextprotocol/client";
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";

const [url, kind] = process.argv.slice(2);
const sdk = kind === "1.x" ? { Client, StreamableHTTPClientTransport } : v2;
const redirectUrl = "http://127.0.0.1:1/unvisited";
const kept = {};
const authProvider = {
  redirectUrl,
  clientMetadata: { client_name: `typescript-${kind}`, redirect_uris: [redirectUrl], grant_types: ["authorization_code", "refresh_token"] },
  clientInformation: () => kept.client,
  saveClientInformation: (client) => void (kept.client = client),
  tokens: () => kept.tokens,
  saveTokens: (tokens) => void (kept.tokens = tokens),
  codeVerifier: () => kept.verifier,
  saveCodeVerifier: (verifier) => void (kept.verifier = verifier),
  redirectToAuthorization: (to) => console.log(to.href),
};
const transport = () => new sdk.StreamableHTTPClientTransport(new URL(url), { authProvider });
const newClient = () => new sdk.Client({ name: `typescript-${kind}`, version: "1" });

const first = transport();
await assert.rejects(newClient().connect(first));
const input = createInterface({ input: process.stdin });
const answer = new URL(await input.question("")).searchParams;
input.close();
await first.finishAuth(kind === "1.x" ? answer.get("code") : answer);

const client = newClient();
await client.connect(transport());
const echo = () => client.callTool({ name: "mcp__mock__echo", arguments: { text: "hi" } });
assert.equal((await echo()).content[0].text, "hi");
// As if it had expired, so that the client must refresh it.
const spent = kept.tokens.refresh_token;
kept.tokens.access_token = "gwa_expired";
assert.equal((await echo()).content[0].text, "hi");
assert.notEqual(kept.tokens.refresh_token, spent);
await client.close();
