// Puts one server instance together, with the same tools, resources and prompts in both protocol modes.

import { McpServer } from "@modelcontextprotocol/server";

import { addChanges } from "./changes.mjs";
import { addInputTools, requestStates } from "./inputs.mjs";
import { addPrompts } from "./prompts.mjs";
import { addResources } from "./resources.mjs";
import { addTaskTools, tasksExtension } from "./tasks.mjs";
import { addTools } from "./tools.mjs";

export function createFixture({ era, perRequest = false }) {
  const server = new McpServer(
    { name: "conformance-fixture", version: "1.0.0" },
    {
      capabilities: { completions: {}, logging: {}, resources: { subscribe: true } },
      extensions: era === "modern" ? [tasksExtension] : [],
      requestState: { verify: requestStates.verify },
    },
  );
  addTools(server);
  addInputTools(server);
  addTaskTools(server, era);
  addResources(server);
  addPrompts(server);
  addChanges(server, { era, perRequest });
  return server;
}
