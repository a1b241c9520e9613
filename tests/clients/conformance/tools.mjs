// Tools that need nothing from the client: content, errors, logs, progress, schemas and resumption.

import { setTimeout as sleep } from "node:timers/promises";

import { AUDIO, IMAGE, STRING, addTool, embedded, buildObjectSchema, text, buildTextResult } from "./content.mjs";

const STEP_MS = 50;

const CONTENT_BY_TOOL = {
  test_simple_text: [text("Plain text.")],
  test_image_content: [IMAGE],
  test_audio_content: [AUDIO],
  test_embedded_resource: [embedded("test://embedded-resource", "text/plain", "Text inside a result.")],
  test_multiple_content_types: [text("Three kinds."), IMAGE, embedded("test://mixed-content-resource", "application/json", "{}")],
};

// The suite looks for each of these keywords in the listing.
const CONTACT_SCHEMA = {
  $schema: "https://json-schema.org/draft/2020-12/schema",
  type: "object",
  $defs: { address: { $anchor: "addressDef", type: "object", properties: { street: STRING, city: STRING } } },
  properties: {
    name: STRING,
    address: { $ref: "#/$defs/address" },
    contactMethod: { ...STRING, enum: ["phone", "email"] },
    phone: STRING,
    email: STRING,
  },
  allOf: [{ anyOf: [{ required: ["phone"] }, { required: ["email"] }] }],
  if: { properties: { contactMethod: { const: "phone" } }, required: ["contactMethod"] },
  then: { required: ["phone"] },
  else: { required: ["email"] },
  additionalProperties: false,
};

const echo = (args) => buildTextResult(JSON.stringify(args));

export function addTools(server) {
  for (const [name, content] of Object.entries(CONTENT_BY_TOOL)) {
    const description = `Returns ${content.map(({ type }) => type).join(", ")} content`;
    addTool(server, name, { description }, () => ({ content }));
  }

  addTool(server, "greet", { description: "Greets by name", schema: buildObjectSchema({ name: STRING }) }, ({ name }) =>
    buildTextResult(`Hello, ${name}!`),
  );

  addTool(server, "test_error_handling", { description: "Returns a tool error" }, () => ({
    ...buildTextResult("Failed on purpose."),
    isError: true,
  }));

  for (const name of ["test_tool_with_logging", "test_logging_tool"]) {
    addTool(server, name, { description: "Logs three messages at level info" }, async (_, { mcpReq }) => {
      for (const message of ["Tool execution started", "Tool processing data", "Tool execution completed"]) {
        await mcpReq.log("info", message);
        await sleep(STEP_MS);
      }
      return buildTextResult("Logged.");
    });
  }

  addTool(server, "test_tool_with_progress", { description: "Reports progress three times" }, async (_, { mcpReq }) => {
    const progressToken = mcpReq._meta?.progressToken;
    for (const progress of [0, 50, 100]) {
      if (progressToken !== undefined) {
        await mcpReq.notify({ method: "notifications/progress", params: { progressToken, progress, total: 100 } });
      }
      await sleep(STEP_MS);
    }
    return buildTextResult("Finished.");
  });

  addTool(server, "json_schema_2020_12_tool", { description: "Echoes a contact", schema: CONTACT_SCHEMA }, echo);

  const regionSchema = buildObjectSchema({ region: { ...STRING, "x-mcp-header": "Region" } });
  addTool(server, "test_header_parameter", { description: "Echoes an argument that is also a header", schema: regionSchema }, echo);

  addTool(server, "test_reconnection", { description: "Closes its stream before it answers" }, async (_, { http }) => {
    // Only legacy HTTP, from 2025-11-25, has a stream that the client can resume.
    http?.closeSSE?.();
    await sleep(STEP_MS);
    return buildTextResult(http?.closeSSE ? "Answered after closing the stream." : "Answered without closing the stream.");
  });
}
