// The ways to serve the fixture, each of which speaks one protocol mode only.

import { randomUUID } from "node:crypto";
import { createServer } from "node:http";

import {
  NodeStreamableHTTPServerTransport,
  localhostHostValidation,
  localhostOriginValidation,
  toNodeHandler,
} from "@modelcontextprotocol/node";
import { SSEServerTransport } from "@modelcontextprotocol/sdk/server/sse.js";
import { createMcpHandler } from "@modelcontextprotocol/server";
import { StdioServerTransport, serveStdio } from "@modelcontextprotocol/server/stdio";

import { changes } from "./changes.mjs";
import { createFixture } from "./fixture.mjs";

const RECONNECT_AFTER_MS = 100;

export const transportsByProtocolMode = {
  legacy: { stdio: serveLegacyStdio, http: serveLegacyHttp, sse: serveLegacySse },
  modern: { stdio: serveModernStdio, http: serveModernHttp },
};

function serveModernStdio() {
  serveStdio(() => createFixture({ era: "modern" }), { legacy: "reject" });
}

function serveModernHttp() {
  const handler = createMcpHandler(() => createFixture({ era: "modern", perRequest: true }), { legacy: "reject", bus: changes });
  listen({ "/mcp": toNodeHandler(handler) });
}

function serveLegacyStdio() {
  return connectLegacy(new StdioServerTransport());
}

function serveLegacyHttp() {
  const sessions = new Map();

  async function openSession() {
    const transport = new NodeStreamableHTTPServerTransport({
      sessionIdGenerator: randomUUID,
      onsessioninitialized: (id) => sessions.set(id, transport),
      onsessionclosed: (id) => sessions.delete(id),
      eventStore: createEventStore(),
      retryInterval: RECONNECT_AFTER_MS,
    });
    await connectLegacy(transport);
    return transport;
  }

  listen({
    "/mcp": async (request, response) => {
      const id = request.headers["mcp-session-id"];
      const transport = id === undefined ? await openSession() : sessions.get(id);
      if (!transport) return response.writeHead(404).end();
      await transport.handleRequest(request, response);
      // The request was not an `initialize`, so nobody can reach this transport again.
      if (transport.sessionId === undefined) await transport.close();
    },
  });
}

function serveLegacySse() {
  const sessions = new Map();
  listen({
    "/sse": async (request, response) => {
      // Clients try a POST first, and fall back to this transport when it is refused.
      if (request.method !== "GET") return response.writeHead(405, { Allow: "GET" }).end();
      const transport = new SSEServerTransport("/messages", response);
      sessions.set(transport.sessionId, transport);
      response.on("close", () => sessions.delete(transport.sessionId));
      await connectLegacy(transport);
    },
    "/messages": async (request, response) => {
      const transport = sessions.get(urlOf(request).searchParams.get("sessionId"));
      if (!transport) return response.writeHead(404).end();
      await transport.handlePostMessage(request, response);
    },
  });
}

// A server that is connected straight to a transport knows only the `initialize` protocol mode.
function connectLegacy(transport) {
  return createFixture({ era: "legacy" }).connect(transport);
}

// Keeps every event for `Last-Event-ID`. An event's id is its position, from 1.
function createEventStore() {
  const events = [];
  return {
    storeEvent: async (stream, message) => String(events.push({ stream, message })),
    getStreamIdForEventId: async (id) => events[id - 1]?.stream,
    async replayEventsAfter(id, { send }) {
      const { stream } = events[id - 1];
      for (let next = Number(id); next < events.length; next++) {
        if (events[next].stream === stream) await send(String(next + 1), events[next].message);
      }
      return stream;
    },
  };
}

const urlOf = (request) => new URL(request.url, "http://127.0.0.1");

function listen(routes) {
  const guards = [localhostHostValidation(), localhostOriginValidation()];
  const server = createServer(async (request, response) => {
    // A guard that refuses has already answered.
    if (!guards.every((allows) => allows(request, response))) return;
    try {
      const route = routes[urlOf(request).pathname];
      if (route) await route(request, response);
      else response.writeHead(404).end();
    } catch (error) {
      console.error(error);
      response.destroy();
    }
  });
  server.listen(0, "127.0.0.1", () => console.log(String(server.address().port)));
}
