// Tools that need elicitation, sampling or roots from the client.

import { randomBytes } from "node:crypto";

import { CLIENT_CAPABILITIES_META_KEY, createRequestStateCodec, inputRequired } from "@modelcontextprotocol/server";

import { BOOLEAN, STRING, addTool, buildObjectSchema, buildTextResult } from "./content.mjs";
import { NAME_FORM, ROOTS, ask, field, form, sample } from "./input_requests.mjs";

// Signed, so that the SDK refuses a state that the client has altered.
export const requestStates = createRequestStateCodec({ key: randomBytes(32) });

const OPTIONS = { ...STRING, enum: ["option1", "option2", "option3"] };
const TITLED_OPTIONS = ["One", "Two", "Three"].map((title, index) => ({ const: `value${index + 1}`, title }));

const FIELDS_WITH_DEFAULTS = {
  name: { ...STRING, default: "John Doe" },
  age: { type: "integer", default: 30 },
  score: { type: "number", default: 95.5 },
  status: { ...STRING, enum: ["active", "inactive", "pending"], default: "active" },
  verified: { ...BOOLEAN, default: true },
};

const ENUM_FIELDS = {
  untitledSingle: OPTIONS,
  titledSingle: { ...STRING, oneOf: TITLED_OPTIONS },
  legacyEnum: { ...STRING, enum: ["opt1", "opt2", "opt3"], enumNames: ["One", "Two", "Three"] },
  untitledMulti: { type: "array", items: OPTIONS },
  titledMulti: { type: "array", items: { anyOf: TITLED_OPTIONS } },
};

const GREETING = sample("Say hello.");
const CONFIRMATION = form("Go on?", { ok: BOOLEAN });

const INPUT_REQUESTS_BY_TOOL = {
  test_elicitation_sep1034_defaults: { profile: form("Check these defaults.", FIELDS_WITH_DEFAULTS, []) },
  test_elicitation_sep1330_enums: { choices: form("Choose from each list.", ENUM_FIELDS, []) },
  test_streaming_elicitation: { user_name: NAME_FORM },
  test_missing_capability: { greeting: GREETING },
  test_input_required_result_sampling: { capital_question: sample("Name the capital of France.") },
  test_input_required_result_list_roots: { client_roots: ROOTS },
};

const INPUT_REQUESTS_BY_TOOL_WITH_STATE = {
  test_input_required_result_request_state: { confirm: CONFIRMATION },
  test_input_required_result_tampered_state: { confirm: CONFIRMATION },
  test_input_required_result_multiple_inputs: { user_name: NAME_FORM, greeting: GREETING, client_roots: ROOTS },
};

const INPUT_REQUEST_BY_CAPABILITY = { elicitation: NAME_FORM, sampling: GREETING, roots: ROOTS };

const echoAnswers = (answers) => buildTextResult(`Answers: ${JSON.stringify(answers)}`);

export function addInputTools(server) {
  for (const [name, inputRequests] of Object.entries(INPUT_REQUESTS_BY_TOOL)) {
    const description = `Asks for ${Object.keys(inputRequests).join(", ")}`;
    addTool(server, name, { description }, (_, ctx) => ask(ctx, inputRequests, echoAnswers));
  }

  for (const [name, inputRequests] of Object.entries(INPUT_REQUESTS_BY_TOOL_WITH_STATE)) {
    const description = `Asks for ${Object.keys(inputRequests).join(", ")}, and needs its state back`;
    addTool(server, name, { description }, async (_, ctx) => {
      const requestState = await requestStates.mint({ tool: name });
      if (ctx.mcpReq.requestState()?.tool !== name) return inputRequired({ inputRequests: inputRequests, requestState });
      return ask(ctx, inputRequests, (answers) => buildTextResult(`state-ok: ${JSON.stringify(answers)}`), requestState);
    });
  }

  addTool(server, "test_sampling", { description: "Samples a prompt", schema: buildObjectSchema({ prompt: STRING }) }, ({ prompt }, ctx) =>
    ask(ctx, { completion: sample(prompt) }, echoAnswers),
  );

  addTool(server, "test_elicitation", { description: "Shows a form", schema: buildObjectSchema({ message: STRING }) }, ({ message }, ctx) =>
    ask(ctx, { account: form(message, { username: STRING, email: STRING }) }, echoAnswers),
  );

  addTool(server, "test_input_required_result_elicitation", { description: "Asks for a name, and greets it" }, (_, ctx) =>
    ask(ctx, { user_name: NAME_FORM }, ({ user_name }) => buildTextResult(`Hello, ${field(user_name, "name")}!`)),
  );

  addTool(server, "test_input_required_result_multi_round", { description: "Asks for a name, then a color" }, async (_, ctx) => {
    const askColor = async (name) => {
      const finish = ({ step2 }) => buildTextResult(`${name} likes ${field(step2, "color")}.`);
      return ask(ctx, { step2: form("Your color?", { color: STRING }) }, finish, await requestStates.mint({ name }));
    };
    // A retry carries only the latest round's answers, so the name travels in the state.
    const name = ctx.mcpReq.requestState()?.name;
    if (name !== undefined) return askColor(name);
    return ask(ctx, { step1: NAME_FORM }, ({ step1 }) => askColor(field(step1, "name")), await requestStates.mint({}));
  });

  addTool(server, "test_input_required_result_capabilities", { description: "Asks only what the client can answer" }, (_, ctx) => {
    const declared = ctx.mcpReq.envelope?.[CLIENT_CAPABILITIES_META_KEY] ?? server.server.getClientCapabilities() ?? {};
    const answerable = Object.entries(INPUT_REQUEST_BY_CAPABILITY).filter(([capability]) => declared[capability]);
    return ask(ctx, Object.fromEntries(answerable), echoAnswers);
  });
}
