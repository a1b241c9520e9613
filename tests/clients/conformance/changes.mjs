// Tools that change the tool list, the prompt list or a resource, and the announcements that every client then gets.

import { InMemoryServerEventBus } from "@modelcontextprotocol/server";

import { addTool, text, buildTextResult } from "./content.mjs";
import { buildPromptResult } from "./prompts.mjs";
import { addResource } from "./resources.mjs";

const WATCHED_NAME = "watched-resource";

const EVENT_BY_TOOL = {
  test_trigger_tool_change: { kind: "tools_list_changed" },
  test_trigger_prompt_change: { kind: "prompts_list_changed" },
  test_trigger_resource_update: { kind: "resource_updated", uri: `test://${WATCHED_NAME}` },
};

export const changes = new InMemoryServerEventBus(console.error);

// Each change is real, because a gateway may keep quiet about a list that reads the same as before.
const revisions = { tools_list_changed: 0, prompts_list_changed: 0, resource_updated: 0 };
const revision = (kind) => `Revision ${revisions[kind]}`;

export function addChanges(server, { era, perRequest }) {
  for (const [name, event] of Object.entries(EVENT_BY_TOOL)) {
    addTool(server, name, { description: `Causes ${event.kind}` }, () => {
      revisions[event.kind]++;
      changes.publish(event);
      return buildTextResult(revision(event.kind));
    });
  }

  const tool = addTool(server, "test_changing_tool", { description: revision("tools_list_changed") }, () =>
    buildTextResult(revision("tools_list_changed")),
  );
  const prompt = server.registerPrompt("test_changing_prompt", { description: revision("prompts_list_changed") }, () =>
    buildPromptResult(text(revision("prompts_list_changed"))),
  );
  addResource(server, WATCHED_NAME, { description: "Changes on request", mimeType: "text/plain" }, () => ({
    text: revision("resource_updated"),
  }));

  // The SDK's HTTP handler feeds its listen streams from the bus itself.
  if (perRequest) return;

  // In modern mode the SDK filters updates by what each listen stream asked for.
  const isSubscribed = era === "modern" ? () => true : trackSubscriptions(server);
  server.server.onclose = changes.subscribe(({ kind, uri }) => {
    // `update` also sends the notification.
    if (kind === "tools_list_changed") tool.update({ description: revision(kind) });
    else if (kind === "prompts_list_changed") prompt.update({ description: revision(kind) });
    else if (isSubscribed(uri)) server.server.sendResourceUpdated({ uri }).catch(console.error);
  });
}

function trackSubscriptions({ server }) {
  const uris = new Set();
  server.setRequestHandler("resources/subscribe", ({ params }) => {
    uris.add(params.uri);
    return {};
  });
  server.setRequestHandler("resources/unsubscribe", ({ params }) => {
    uris.delete(params.uri);
    return {};
  });
  return (uri) => uris.has(uri);
}
