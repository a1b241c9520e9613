// Refreshes the `data-live` regions without moving or replacing anything that the user is about to activate.

const REFRESH_INTERVAL_MS = 2000;
const CONTROLS = "a, button, input, select, textarea, summary";
const TOKEN_FIELD = "input[name=form_token]";

/** The table or control under the pointer, the element with keyboard focus, and the start of the selection. */
function getPinnedElements() {
  const main = document.querySelector("main");
  const pinned = [...main.querySelectorAll(`:is(.scroll, ${CONTROLS}):hover, :focus-visible`)];
  const selection = getSelection();
  if (!selection.isCollapsed && main.contains(selection.anchorNode)) pinned.push(selection.anchorNode.parentElement);
  return pinned;
}

function containsPinned(node, pinned) {
  return pinned.some((element) => node.contains(element));
}

/** The viewport coordinates of the pinned elements, and of the rows and controls in them. */
function getPositions(pinned) {
  const elements = pinned.flatMap((element) => [element, ...element.querySelectorAll(`tr, ${CONTROLS}`)]);
  return elements.map((element) => element.getBoundingClientRect()).flatMap(({ x, y }) => [x, y]);
}

function getScrollContainers(node) {
  return node instanceof Element ? [node, ...node.querySelectorAll(".scroll, pre")] : [];
}

/** Swaps each `[current, replacement]` pair of nodes, and keeps their scroll offsets. */
function swapNodes(pairs) {
  const offsets = pairs.map(([current]) => getScrollContainers(current).map((element) => [element.scrollLeft, element.scrollTop]));
  for (const [current, replacement] of pairs) current.replaceWith(replacement);
  pairs.forEach(([, replacement], pairIndex) => {
    getScrollContainers(replacement).forEach((element, index) => element.scrollTo(...(offsets[pairIndex][index] ?? [0, 0])));
  });
}

/** Replaces each node by a copy of its latest version, and rolls all back if a pinned element has moved. */
function tryReplace(pairs, pinned) {
  const changes = pairs.filter(([current, latest]) => !current.isEqualNode(latest)).map(([current, latest]) => [current, document.importNode(latest, true)]);
  const positions = getPositions(pinned);
  const pageOffset = [scrollX, scrollY];
  swapNodes(changes);
  if (getPositions(pinned).every((position, index) => Math.abs(position - positions[index]) < 1)) return true;
  swapNodes(changes.map((pair) => pair.toReversed()));
  scrollTo(...pageOffset);
  return false;
}

/** Keeps the rows, their order and their controls, and updates the other cells. A row's first cell is its key. */
function patchTable(current, latest, pinned) {
  const groupRows = (table) => Map.groupBy(table.querySelectorAll("tbody tr"), (row) => row.cells[0].textContent);
  const latestRows = groupRows(latest);
  const pairs = [];
  for (const [key, rows] of groupRows(current)) {
    if (rows.length !== 1 || latestRows.get(key)?.length !== 1) continue;
    const latestCells = latestRows.get(key)[0].cells;
    for (const cell of rows[0].cells) {
      if (!cell.querySelector(CONTROLS) && !containsPinned(cell, pinned)) pairs.push([cell, latestCells[cell.cellIndex]]);
    }
  }
  tryReplace(pairs, pinned);
  return current.isEqualNode(latest);
}

function isSameSection(current, latest) {
  const getHeading = (element) => element.querySelector(":scope > h2")?.textContent;
  return current.tagName === latest?.tagName && current.className === latest.className && getHeading(current) === getHeading(latest);
}

/** Updates as much of `current` as the pinned elements allow, and returns whether that was all of it. */
function patchElement(current, latest, pinned) {
  if (current.isEqualNode(latest)) return true;
  if (!containsPinned(current, pinned)) return tryReplace([[current, latest]], pinned);
  if (!isSameSection(current, latest)) return false;
  if (current.matches(".scroll")) return patchTable(current, latest, pinned);
  if (current.matches("form") || pinned.includes(current)) return false;

  // Empty text nodes pad the shorter list, so that an insertion or a removal is a replacement too.
  const length = Math.max(current.childNodes.length, latest.childNodes.length);
  for (const parent of [current, latest]) {
    while (parent.childNodes.length < length) parent.append("");
  }
  const pairs = [...current.childNodes].map((child, index) => [child, latest.childNodes[index]]);
  const isPinnedPair = ([child]) => containsPinned(child, pinned);
  // The siblings of an outdated control describe what it acts on, so they are updated only with it.
  const isComplete = pairs.filter(isPinnedPair).every((pair) => patchElement(...pair, pinned)) && tryReplace(pairs.filter((pair) => !isPinnedPair(pair)), pinned);
  current.normalize();
  latest.normalize();
  return isComplete;
}

async function refreshPage() {
  // The browser's cached copy must keep this page's form token for Back.
  const response = await fetch(location.href, { cache: "no-store" });
  if (response.redirected) return location.reload();
  if (!response.ok) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const token = document.querySelector(TOKEN_FIELD).value;
  for (const field of page.querySelectorAll(TOKEN_FIELD)) field.value = token;

  const pinned = getPinnedElements();
  const results = [...document.querySelectorAll("[data-live]")].map((region) => {
    const latest = page.getElementById(region.id);
    return !latest || patchElement(region, latest, pinned);
  });
  document.getElementById("paused").hidden = results.every(Boolean);
}

async function runRefreshLoop() {
  if (!document.hidden) {
    document.getElementById("stale").hidden = await refreshPage().then(() => true, () => false);
  }
  setTimeout(runRefreshLoop, REFRESH_INTERVAL_MS);
}

if (document.querySelector("[data-live]")) setTimeout(runRefreshLoop, REFRESH_INTERVAL_MS / 2);
