// A real oidc-provider on loopback, which prints its port. Any login is accepted.
//
//   identity.mjs team GATEWAY_URL   The team's provider, without registration or resource indicators.
//                                   /person?sub=…&claims=… sets what it says of somebody.
//   identity.mjs upstream           An MCP server at /mcp that it protects, with tokens of four seconds.

import { createServer } from "node:http";

import { toNodeHandler } from "@modelcontextprotocol/node";
import { McpServer, createMcpHandler } from "@modelcontextprotocol/server";
import Provider from "oidc-provider";

const [role, gateway] = process.argv.slice(2);
const server = createServer();
await new Promise((listening) => server.listen(0, "127.0.0.1", listening));
const url = `http://127.0.0.1:${server.address().port}`;
console.log(String(server.address().port));
console.info = console.warn = () => {};

function team() {
  const people = new Map();
  const provider = new Provider(url, {
    clients: [{ client_id: "gateway", client_secret: "a secret+with:odd/signs", redirect_uris: [`${gateway}/sign-in/oidc/callback`] }],
    features: { registration: { enabled: false }, resourceIndicators: { enabled: false } },
    claims: { email: ["email", "email_verified"], profile: ["preferred_username", "groups"] },
    findAccount: (_, sub) => ({ accountId: sub, claims: () => ({ sub, ...people.get(sub) }) }),
  });
  const serve = provider.callback();
  return async (request, response) => {
    const asked = new URL(request.url, url);
    if (asked.pathname !== "/person") return serve(request, response);
    people.set(asked.searchParams.get("sub"), JSON.parse(asked.searchParams.get("claims")));
    response.end();
  };
}

function upstream() {
  const resource = `${url}/mcp`;
  const provider = new Provider(url, {
    features: {
      registration: { enabled: true },
      resourceIndicators: {
        enabled: true,
        getResourceServerInfo: () => ({ scope: "tools", audience: resource, accessTokenFormat: "opaque", accessTokenTTL: 4 }),
      },
    },
    scopes: ["openid", "tools"],
    clockTolerance: 0,
    issueRefreshToken: () => true,
    // A refresh token that is used twice then ends the whole grant.
    rotateRefreshToken: true,
  });
  const serve = provider.callback();
  return async (request, response) => {
    if (request.url === "/.well-known/oauth-protected-resource/mcp") {
      response.setHeader("content-type", "application/json");
      return response.end(JSON.stringify({ resource, authorization_servers: [url], scopes_supported: ["tools"] }));
    }
    if (request.url !== "/mcp") return serve(request, response);
    const token = await provider.AccessToken.find(request.headers.authorization?.slice("Bearer ".length));
    if (token?.aud !== resource) return response.writeHead(401, { "www-authenticate": "Bearer" }).end();
    const handler = createMcpHandler(() => {
      const mcp = new McpServer({ name: "protected", version: "1" });
      const text = `${token.accountId} ${token.iat}`;
      mcp.registerTool("whoami", {}, () => ({ content: [{ type: "text", text }] }));
      return mcp;
    });
    await toNodeHandler(handler)(request, response);
  };
}

server.on("request", { team, upstream }[role]());
