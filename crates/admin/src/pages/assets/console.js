// Confirmation dialogs, copy buttons, the session check after Back, and scrolling to the current navigation link.

document.addEventListener("submit", (event) => {
  const message = event.target.dataset.confirm;
  if (message && !confirm(message)) event.preventDefault();
});

document.addEventListener("click", async ({ target }) => {
  if (!target.matches("[data-copy]")) return;
  const text = target.previousElementSibling;
  getSelection().selectAllChildren(text);
  // Over plain HTTP a page gets no clipboard, and the selection has to do.
  await navigator.clipboard?.writeText(text.textContent);
  target.textContent = navigator.clipboard ? "Copied" : "Selected";
});

/** Whether the user who loaded this page is still signed in. */
async function isSessionCurrent(accountUrl) {
  const response = await fetch(accountUrl, { cache: "no-store" });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const getUserName = (root) => root.querySelector(".who span")?.textContent;
  return getUserName(page) === getUserName(document);
}

// Browsers ignore `Clear-Site-Data` over plain HTTP, and a session can also expire. A page whose
// session is current is not reloaded, because a new form token would let a form be processed twice.
addEventListener("pageshow", async ({ persisted }) => {
  if (!persisted) return;
  const accountUrl = document.querySelector("header nav a:last-child").href;
  document.body.hidden = true;
  if (await isSessionCurrent(accountUrl).catch(() => false)) document.body.hidden = false;
  // `reload` would send a POST again.
  else location.replace(location.pathname + location.search);
});

document.querySelector("header [aria-current]")?.scrollIntoView({ block: "nearest", inline: "center" });
