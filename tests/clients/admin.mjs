// An admin goes through every page in Chromium: KEY=… admin.mjs URL CONFIG_FILE
// With SCREENSHOTS set to a directory, it saves each page there, wide and light, and narrow and dark.

import assert from "node:assert/strict";
import { once } from "node:events";
import { appendFile } from "node:fs/promises";
import { createServer } from "node:http";

import { launchBrowser, signIn } from "./chromium.mjs";
import { connect, getText } from "./connect.mjs";

const INJECTION_TEXT = `"'></pre><img src=x onerror=alert(1)><script>alert(2)</script>`;
const [url, configFile] = process.argv.slice(2);
const { origin } = new URL(url);
const { client, call } = await connect(url, "1.x");
const mock = async (name, args = {}) => getText(await call("mcp__router__call_tool", { name: `mcp__mock__${name}`, arguments: args }));

const browser = await launchBrowser();
const context = await browser.newContext({ viewport: { width: 1280, height: 860 } });
const page = await context.newPage();
const unexpectedEvents = [];
page.on("dialog", (dialog) => (dialog.type() === "confirm" ? dialog.accept() : unexpectedEvents.push(dialog.message())));
page.on("pageerror", (error) => unexpectedEvents.push(error));
page.on("console", (message) => message.text().includes("Content Security Policy") && unexpectedEvents.push(message.text()));
page.on("request", (request) => request.url().startsWith(origin) || unexpectedEvents.push(request.url()));

const open = (name) => page.getByRole("navigation", { name: "Pages" }).getByRole("link", { name, exact: true }).click();
const press = (name, within = page) => within.getByRole("button", { name, exact: true }).first().click();
const row = (words) => page.getByRole("row").filter({ hasText: words }).first();

async function assertPageShows(words, picture) {
  // A live region pauses under the pointer.
  await page.mouse.move(0, 0);
  await page.locator("main").getByText(words).filter({ visible: true }).first().waitFor();
  assert.equal(await page.locator("main img, main script").count(), 0);
  if (!picture) return;
  for (const [width, colorScheme] of [[390, "dark"], [1280, "light"]]) {
    await page.setViewportSize({ width, height: 860 });
    await page.emulateMedia({ colorScheme });
    assert.ok((await page.locator("html").evaluate((it) => it.scrollWidth)) <= width, `${picture} is too wide`);
    if (process.env.SCREENSHOTS) await page.screenshot({ path: `${process.env.SCREENSHOTS}/${picture}-${width}.png`, fullPage: true });
  }
}

await page.goto(`${origin}/admin`);
await signIn(page, process.env.KEY);
await assertPageShows("No tool was called", "empty");
await mock("echo", { text: "hello" });
await page.getByText("No tool was called").waitFor({ state: "detached" });
await assertPageShows("Tokens saved, about", "overview");

await open("Servers");
await assertPageShows("failing", "servers");
await row("mock").getByRole("link").click();
await mock("shell", { command: `cat > /proc/$PPID/fd/2 <<'END'\n${INJECTION_TEXT}\nEND` });
await mock("set_tools", { tools: [{ name: "<b>bold</b>", description: `Wombat ${INJECTION_TEXT}`, inputSchema: { type: "object" } }] });
await assertPageShows("<b>bold</b>");
await page.locator("section", { hasText: "Recent standard error" }).getByText(INJECTION_TEXT).waitFor();
await assertPageShows("Approve these changes", "server");
await press("Approve these changes");
await page.getByText("Approve these changes").waitFor({ state: "detached" });

await open("Playground");
while (!(await page.getByText(`Wombat ${INJECTION_TEXT}`).count())) await page.goto(`${origin}/admin/search?query=wombat`);
await page.getByLabel("Task").fill("say the text back");
await press("Search");
await page.getByText("Run it, as yourself").first().click();
await assertPageShows("by words", "playground");
await page.getByLabel("Arguments, as JSON").first().fill(JSON.stringify({ text: "<i>echoed</i>" }));
await press("Run");
await assertPageShows("<i>echoed</i>", "result");

await open("Tasks");
await mock("sleep", { ms: 600000 });
await assertPageShows("working", "tasks");
await press("Cancel");
await assertPageShows("cancelled");

for (const order of ["Restart", "Stop"]) {
  const before = await mock("whoami");
  await page.goto(`${origin}/admin/servers/mock`);
  await assertPageShows("running");
  await press(order);
  if (order === "Stop") await assertPageShows("None is running");
  for (let now = before; now === before || !now.startsWith("{"); ) now = await mock("whoami");
}

await open("Users and keys");
await page.getByLabel("User, who is made if new").fill("ada");
await page.getByLabel("What it is for").fill(INJECTION_TEXT);
await press("Make a key");
const key = await page.locator("pre").textContent();
const statusOf = async (key) => (await fetch(`${origin}/metrics`, { headers: { authorization: `Bearer ${key}` } })).status;
await page.getByRole("link", { name: "Done" }).click();
await assertPageShows(INJECTION_TEXT, "users");
await page.goto(`${origin}/admin/search?query=wombat&user=ada`);
await assertPageShows("No tool that this user may use fits");

// Another port is another origin of the same site, so the browser sends the cookie along.
const form = `<form method=post action="${origin}/admin/users"><input name=user value=ada><button name=act value=disable>Go</button></form>`;
const other = createServer((_, response) => response.setHeader("content-type", "text/html").end(form)).listen(0, "127.0.0.1");
await once(other, "listening");
const crossOriginServer = `http://127.0.0.1:${other.address().port}`;
await page.goto(crossOriginServer);
await press("Go");
await page.getByText("own pages may send this").waitFor();
other.close();
await page.goto(`${origin}/admin`);
await open("Users and keys");
await row("ada").getByText("active").waitFor();
assert.equal(await statusOf(key), 403);
await press("Revoke", row("onerror"));
while ((await statusOf(key)) !== 401);

await open("Audit trail");
await assertPageShows("key.revoke", "audit");
await page.getByLabel("event").fill("task.cancel");
await press("Filter");
await page.waitForURL(/event=task/);
assert.equal(await page.getByRole("row").count(), 2);

await open("Find servers");
await page.getByLabel("What should it do?").fill("run SQL on postgres");
await press("Find");
await assertPageShows("[servers.", "advisor");

await open("Config");
await appendFile(configFile, "\nno_such_setting = 1\n");
await assertPageShows("no_such_setting", "config");

await open("My account");
await assertPageShows("not connected", "account");
await press("Make a key");
assert.equal(await statusOf(await page.locator("pre").textContent()), 200);
await press("Sign out");
await page.getByLabel("Your gateway key").waitFor();

assert.deepEqual(unexpectedEvents.filter((it) => it !== `${crossOriginServer}/` && it !== `${crossOriginServer}/favicon.ico`), []);
await Promise.all([browser.close(), client.close()]);
