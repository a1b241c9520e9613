// Repeated form submissions and live tables in Chromium: KEY=… forms.mjs URL

import assert from "node:assert/strict";

import { launchBrowser, signIn } from "./chromium.mjs";
import { connect, getText } from "./connect.mjs";

const [url] = process.argv.slice(2);
const { origin } = new URL(url);
const { client, call } = await connect(url, "1.x");
const callMock = async (name, args = {}) => getText(await call("mcp__router__call_tool", { name: `mcp__mock__${name}`, arguments: args }));
const startTask = async () => (await callMock("sleep", { ms: 600000 })).match(/[0-9a-f]{32}/)[0].slice(0, 8);
const browser = await launchBrowser();

async function openPage(path, javaScriptEnabled = true) {
  const context = await browser.newContext({ javaScriptEnabled, viewport: { width: 1280, height: 860 } });
  const page = await context.newPage();
  page.on("pageerror", (error) => assert.fail(error));
  await page.goto(origin + path);
  await signIn(page, process.env.KEY);
  await page.waitForURL(origin + path);
  return page;
}

const getButton = (scope, name) => scope.getByRole("button", { name, exact: true }).first();
const getRow = (page, words) => page.getByRole("row").filter({ hasText: words });
const waitUntilPaused = (page) => page.getByText("Updates are paused").waitFor();

/** Runs `action`, dismisses the confirmation that it opens, and returns its message. */
async function readConfirmation(page, action) {
  const message = page.waitForEvent("dialog").then(async (dialog) => {
    await dialog.dismiss();
    return dialog.message();
  });
  await action();
  return message;
}

async function clickAtPointer(page) {
  await page.mouse.down();
  await page.mouse.up();
}

for (const javaScriptEnabled of [true, false]) {
  const page = await openPage("/account", javaScriptEnabled);
  const keyName = `JavaScript ${javaScriptEnabled}`;
  const createKey = async () => {
    await page.getByLabel("What it is for").fill(keyName);
    await getButton(page, "Make a key").click();
    await page.getByRole("heading", { name: "New key" }).waitFor();
    return page.locator("pre").textContent();
  };
  const key = await createKey();
  await page.reload();
  assert.equal(await page.locator("pre").textContent(), key);
  await page.goBack();
  assert.equal(await createKey(), key);
  await page.getByRole("link", { name: "Done" }).click();
  await getRow(page, keyName).waitFor();
  assert.equal(await getRow(page, keyName).count(), 1);

  // The second click aborts the first request while the tool is running.
  const previousCount = Number(await callMock("count"));
  await page.goto(`${origin}/admin/search?query=mcp__mock__count`);
  await page.getByText("Run it, as yourself").first().click();
  await page.getByLabel("Arguments, as JSON").first().fill(JSON.stringify({ ms: 1500 }));
  await getButton(page, "Run").dblclick({ delay: 100 });
  await page.getByRole("heading", { name: "Result" }).waitFor();
  assert.match(await page.locator("pre").textContent(), new RegExp(`"${previousCount + 1}"`));
  assert.equal(Number(await callMock("count")), previousCount + 2);

  // The cached copy of a page does not outlive its session.
  await page.goto(`${origin}/account`);
  await getButton(page, "Sign out").click();
  await page.waitForURL(/sign-in/);
  await page.goBack();
  await page.getByLabel("Your gateway key").waitFor();
  await page.context().close();
}

// A new row waits while the pointer is on the table, and the existing cells are still updated.
const firstTask = await startTask();
const page = await openPage("/admin/tasks");
const cancelButton = getButton(getRow(page, firstTask), "Cancel");
await cancelButton.hover();
const buttonBox = await cancelButton.boundingBox();
const secondTask = await startTask();
await waitUntilPaused(page);
const rowText = await getRow(page, firstTask).textContent();
await getRow(page, firstTask).filter({ hasNotText: rowText }).waitFor();
assert.deepEqual(await cancelButton.boundingBox(), buttonBox);
assert.match(await readConfirmation(page, () => clickAtPointer(page)), new RegExp(`admin's task ${firstTask} \\(mock/sleep\\)`));
await page.mouse.move(0, 0);
await getRow(page, secondTask).waitFor();
await page.getByText("Updates are paused").waitFor({ state: "hidden" });

// The same holds for keyboard focus.
await getRow(page, secondTask).getByRole("link").focus();
await page.keyboard.press("Tab");
const thirdTask = await startTask();
await waitUntilPaused(page);
assert.equal(await getRow(page, thirdTask).count(), 0);
assert.match(await readConfirmation(page, () => page.keyboard.press("Enter")), new RegExp(secondTask));

await page.goto(`${origin}/admin/users`);
await getButton(getRow(page, "JavaScript false"), "Revoke").hover();
const secondPage = await openPage("/admin/users");
await secondPage.getByLabel("User, who is made if new").fill("ada");
await getButton(secondPage, "Make a key").click();
await secondPage.getByRole("link", { name: "Done" }).click();
assert.match(await readConfirmation(secondPage, () => getButton(secondPage, "Disable").click()), /the user ada/);
await waitUntilPaused(page);
assert.match(await readConfirmation(page, () => clickAtPointer(page)), /admin's key \w+ \(“JavaScript false”\)/);

// The pointer on a toolbar button does not pause the sections below it.
await page.goto(`${origin}/admin/servers/mock`);
for (const action of ["Restart", "Stop"]) {
  assert.match(await readConfirmation(page, () => getButton(page, action).click()), new RegExp(`${action} all instances of mock`));
}
await callMock("fill", { stderr_bytes: 100 });
await page.getByText("e".repeat(99)).waitFor();

await Promise.all([browser.close(), client.close()]);
