// Input requests for the client. The SDK returns them in modern mode, and sends them as requests in legacy mode.

import { inputRequired, inputResponse } from "@modelcontextprotocol/server";

import { STRING, buildObjectSchema, text, buildUserMessage } from "./content.mjs";

const RESPONSE_KIND_BY_METHOD = { "elicitation/create": "elicit", "sampling/createMessage": "sampling", "roots/list": "roots" };

export const form = (message, properties, required) => inputRequired.elicit({ message, requestedSchema: buildObjectSchema(properties, required) });
export const sample = (prompt) => inputRequired.createMessage({ messages: [buildUserMessage(text(prompt))], maxTokens: 100 });

export const NAME_FORM = form("Your name?", { name: STRING });
export const ROOTS = inputRequired.listRoots();

// Asks until every input request has an answer of its kind, then returns what `finish` makes of the answers.
export function ask(ctx, inputRequests, finish, requestState) {
  const responses = ctx.mcpReq.inputResponses;
  const entries = Object.entries(inputRequests);
  if (entries.some(([key, { method }]) => inputResponse(responses, key).kind !== RESPONSE_KIND_BY_METHOD[method])) {
    return inputRequired({ inputRequests: inputRequests, requestState });
  }
  return finish(Object.fromEntries(entries.map(([key]) => [key, responses[key]])));
}

// A form that was declined or cancelled has no content, so its action stands in for the field.
export const field = (answer, name) => answer.content?.[name] ?? `(${answer.action})`;
