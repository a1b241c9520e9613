// Tools that run as tasks in modern mode, and do the same work within the call in legacy mode.

import { setTimeout as sleep } from "node:timers/promises";

import { ProtocolError, ProtocolErrorCode } from "@modelcontextprotocol/server";
import { InMemoryTaskStore, TasksExtension, declaresTasksExtension } from "@modelcontextprotocol/server/ext/tasks";

import { BOOLEAN, STRING, addTool, buildObjectSchema, buildTextResult } from "./content.mjs";
import { NAME_FORM, ask, field, form } from "./input_requests.mjs";

const WORK_SECONDS = 1;

const store = new InMemoryTaskStore();
export const tasksExtension = new TasksExtension(store, { defaultPollIntervalMs: 100 });

const wait = (seconds, signal) => sleep(seconds * 1000, undefined, { signal });

// `askFirst` is asked before a task exists and `askDuring` by the task. A `taskOnly` tool refuses a modern client
// that has not declared the extension.
const JOBS = {
  slow_compute: {
    description: "Sleeps, then answers",
    schema: buildObjectSchema({ seconds: { type: "number", minimum: 0 }, label: STRING }, ["seconds"]),
    async run({ args: { seconds, label = "job" }, signal }) {
      await wait(seconds, signal);
      return buildTextResult(`Finished ${label} after ${seconds} s.`);
    },
  },
  failing_job: {
    description: "Sleeps, then returns a tool error",
    taskOnly: true,
    async run({ signal }) {
      await wait(WORK_SECONDS, signal);
      return { ...buildTextResult("Failed on purpose."), isError: true };
    },
  },
  protocol_error_job: {
    description: "Sleeps, then ends in a JSON-RPC error",
    async run({ signal }) {
      await wait(WORK_SECONDS, signal);
      throw new Error("Broke on purpose.");
    },
  },
  confirm_delete: {
    description: "Asks whether to delete a file, and deletes nothing",
    schema: buildObjectSchema({ filename: STRING }),
    askDuring: ({ filename }) => ({ confirmation: form(`Delete ${filename}?`, { confirm: BOOLEAN }) }),
    run: ({ args, answers }) => buildTextResult(`${answers.confirmation.content?.confirm ? "Deleted" : "Kept"} ${args.filename}.`),
  },
  multi_input: {
    description: "Asks two input requests at once",
    askDuring: () => ({ user_name: NAME_FORM, confirmation: form("Go on?", { confirm: BOOLEAN }) }),
    run: ({ answers }) => buildTextResult(`Answers: ${JSON.stringify(answers)}`),
  },
  test_tool_with_task: {
    description: "Asks for a name, then greets it after a while",
    taskOnly: true,
    askFirst: { user_name: NAME_FORM },
    async run({ answers, signal }) {
      await wait(WORK_SECONDS, signal);
      return buildTextResult(`Hello, ${field(answers.user_name, "name")}!`);
    },
  },
};

async function startTask(job, args, firstAnswers, ctx) {
  const created = await tasksExtension.create(ctx);
  const task = store.handle(created.taskId);
  task
    .requireInput(job.askDuring?.(args) ?? {})
    .then((answers) => job.run({ args, answers: { ...firstAnswers, ...answers }, signal: task.signal }))
    .then(task.complete, ({ message }) => task.fail({ code: ProtocolErrorCode.InternalError, message }));
  return created;
}

export function addTaskTools(server, era) {
  for (const [name, job] of Object.entries(JOBS)) {
    addTool(server, name, job, (args, ctx) => {
      if (era === "modern" && (job.taskOnly || declaresTasksExtension(ctx))) {
        return ask(ctx, job.askFirst ?? {}, (answers) => startTask(job, args, answers, ctx));
      }
      const inputRequests = { ...job.askFirst, ...job.askDuring?.(args) };
      return ask(ctx, inputRequests, (answers) => job.run({ args, answers, signal: ctx.mcpReq.signal }));
    });
  }

  // The SDK turns whatever a tool throws into a tool error, so the JSON-RPC error has to be raised outside the tool.
  server.server.use("tools/call", async (request, ctx, next) => {
    const result = await next(request, ctx);
    if (request.params.name === "protocol_error_job" && result.isError) {
      throw new ProtocolError(ProtocolErrorCode.InternalError, result.content[0].text);
    }
    return result;
  });
}
