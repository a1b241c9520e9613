// The resources that never change, and the template.

import { ResourceTemplate } from "@modelcontextprotocol/server";

import { IMAGE } from "./content.mjs";

export function addResource(server, name, { description, mimeType }, read) {
  const uri = `test://${name}`;
  server.registerResource(name, uri, { description, mimeType }, () => ({ contents: [{ uri, mimeType, ...read() }] }));
}

export function addResources(server) {
  addResource(server, "static-text", { description: "Fixed text", mimeType: "text/plain" }, () => ({ text: "Fixed text." }));
  addResource(server, "static-binary", { description: "One pixel", mimeType: IMAGE.mimeType }, () => ({ blob: IMAGE.data }));

  const mimeType = "application/json";
  const template = new ResourceTemplate("test://template/{id}/data", { list: undefined });
  server.registerResource("template", template, { description: "Echoes the id in its URI", mimeType }, (uri, { id }) => ({
    contents: [{ uri: uri.href, mimeType, text: JSON.stringify({ id }) }],
  }));
}
