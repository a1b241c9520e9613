// Content blocks, and shorthands for declaring what returns them.

import { fromJsonSchema } from "@modelcontextprotocol/server";

export const STRING = { type: "string" };
export const BOOLEAN = { type: "boolean" };

const PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNoAAAAggCBd81ytgAAAABJRU5ErkJggg==";
const SILENT_SAMPLE = "UklGRiYAAABXQVZFZm10IBAAAAABAAEAQB8AAIA+AAACABAAZGF0YQIAAAAAAA==";
export const IMAGE = { type: "image", mimeType: "image/png", data: PIXEL };
export const AUDIO = { type: "audio", mimeType: "audio/wav", data: SILENT_SAMPLE };

export const text = (text) => ({ type: "text", text });
export const embedded = (uri, mimeType, text) => ({ type: "resource", resource: { uri, mimeType, text } });
export const buildTextResult = (message) => ({ content: [text(message)] });
export const buildUserMessage = (content) => ({ role: "user", content });

export const buildObjectSchema = (properties, required = Object.keys(properties)) => ({ type: "object", properties, required });

// Modern mode builds a server for every HTTP request, and the SDK would compile and keep each schema anew.
const compiledSchemas = new Map();

export function compiled(schema) {
  const key = JSON.stringify(schema);
  if (!compiledSchemas.has(key)) compiledSchemas.set(key, fromJsonSchema(schema));
  return compiledSchemas.get(key);
}

// Every tool gets a schema, so that every handler is called as `(args, ctx)`.
export function addTool(server, name, { description, schema = buildObjectSchema({}) }, handler) {
  return server.registerTool(name, { description, inputSchema: compiled(schema) }, handler);
}
