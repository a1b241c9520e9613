// The prompts, and completion of their arguments.

import { IMAGE, STRING, compiled, embedded, buildObjectSchema, text, buildUserMessage } from "./content.mjs";
import { ask, field, form } from "./input_requests.mjs";

const COMPLETIONS = ["paris", "park", "party", "test"];
const CONTEXT_FORM = form("Which context?", { context: STRING });

export const buildPromptResult = (...contents) => ({ messages: contents.map(buildUserMessage) });

export function addPrompts(server) {
  const addPrompt = (name, description, properties, handler) =>
    server.registerPrompt(name, { description, argsSchema: compiled(buildObjectSchema(properties)) }, handler);

  addPrompt("test_simple_prompt", "One text message", {}, () => buildPromptResult(text("A plain prompt.")));

  addPrompt("test_prompt_with_arguments", "Echoes two arguments", { arg1: STRING, arg2: STRING }, ({ arg1, arg2 }) =>
    buildPromptResult(text(`arg1='${arg1}', arg2='${arg2}'`)),
  );

  addPrompt("test_prompt_with_embedded_resource", "Embeds a resource", { resourceUri: STRING }, ({ resourceUri }) =>
    buildPromptResult(embedded(resourceUri, "text/plain", "Text inside a prompt."), text("Summarize this resource.")),
  );

  addPrompt("test_prompt_with_image", "Shows an image", {}, () => buildPromptResult(IMAGE, text("Describe this image.")));

  addPrompt("test_input_required_result_prompt", "Asks for its context", {}, (_, ctx) =>
    ask(ctx, { user_context: CONTEXT_FORM }, ({ user_context }) => buildPromptResult(text(`Context: ${field(user_context, "context")}`))),
  );

  server.server.setRequestHandler("completion/complete", ({ params }) => {
    const values = COMPLETIONS.filter((value) => value.startsWith(params.argument.value));
    return { completion: { values, total: values.length, hasMore: false } };
  });
}
