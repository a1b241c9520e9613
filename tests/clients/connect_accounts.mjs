// Two users connect their own accounts in Chromium, and then call across a refresh:
// connect_accounts.mjs URL ADAS_KEY BOBS_KEY

import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";

import { launchBrowser, signIn } from "./chromium.mjs";
import { connect, getText } from "./connect.mjs";

const [url, ...keys] = process.argv.slice(2);
const browser = await launchBrowser();
const people = [];
for (const [at, name] of ["ada", "bob"].entries()) {
  process.env.KEY = keys[at];
  const { client, call } = await connect(url, ["1.x", "2.x-modern"][at]);
  const found = JSON.parse(getText(await call("mcp__router__search_and_activate", { query: "support tickets" })));
  const page = await (await browser.newContext()).newPage();
  await page.goto(found.connect.desk);
  await signIn(page, keys[at]);
  await page.getByRole("button", { name: "Continue to sign in" }).click();
  await page.locator("[name=login]").fill(name);
  await page.locator("[name=password]").fill("any");
  await page.getByRole("button", { name: "Sign-in" }).click();
  await page.getByRole("button", { name: "Continue" }).click();
  await page.getByText("desk is connected").waitFor();
  people.push({ name, client, call, tokens: new Set() });
}
await browser.close();

async function whoami({ name, call, tokens }) {
  const [account, issuedAt] = getText(await call("mcp__router__call_tool", { name: "mcp__desk__whoami", sync: true })).split(" ");
  assert.equal(account, name);
  tokens.add(issuedAt);
}

for (let round = 0; round < 3; round++) {
  await Promise.all(people.flatMap((person) => Array.from({ length: 50 }, () => whoami(person))));
  await sleep(round < 2 ? 4500 : 0);
}
assert.ok(people.every(({ tokens }) => tokens.size >= 3));
await Promise.all(people.map(({ client }) => client.close()));
