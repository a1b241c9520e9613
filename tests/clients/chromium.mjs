// Debian's Chromium, which may reach loopback only.

import { chromium } from "playwright-core";

export function launchBrowser() {
  const args = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"];
  return chromium.launch({ executablePath: "/usr/bin/chromium", args });
}

/** On the sign-in page. */
export async function signIn(page, key) {
  await page.getByLabel("Your gateway key").fill(key);
  await page.getByRole("button", { name: "Sign in" }).click();
}
