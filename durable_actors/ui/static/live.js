// Keeps a page live: fetches it again, and swaps in the [data-live] parts that have changed.
"use strict";

const INTERVAL = 1000;
// As the server sent each part, so that typing in a form does not count as a change.
const sent = new Map([...document.querySelectorAll("[data-live]")].map((part) => [part.id, part.innerHTML]));
const stale = document.getElementById("stale");
let isPressing = false;

function isInUse(part) {
  const selection = getSelection();
  const isSelected = !selection.isCollapsed && part.contains(selection.anchorNode);
  return isPressing || isSelected || part.querySelector("input:focus") !== null;
}

function identity(control) {
  const fields = [...(control.closest("form")?.querySelectorAll("input[type=hidden]") ?? [])];
  const details = control.closest("details")?.id;
  return JSON.stringify([control.value, control.getAttribute("href"), details, fields.map((each) => each.value)]);
}

function swap(part, fresh) {
  const focusable = () => [...part.querySelectorAll("a, button, summary")];
  const focused = focusable().find((each) => each === document.activeElement);
  const rank = focusable().indexOf(focused);
  const opened = new Set([...part.querySelectorAll("details[open]")].map((each) => each.id));
  const edited = [...part.querySelectorAll("input")].filter((each) => each.value !== each.defaultValue);
  sent.set(part.id, fresh.innerHTML);
  part.replaceChildren(...fresh.childNodes);
  for (const each of part.querySelectorAll("details")) each.open = opened.has(each.id);
  for (const each of edited) part.querySelector(`input[name="${each.name}"]`)?.replaceWith(each);
  // Focus must not pass to another action, or to the same one on another object.
  const heirs = focused ? focusable().filter((each) => identity(each) === identity(focused)) : [];
  (heirs.includes(focusable()[rank]) ? focusable()[rank] : heirs[0])?.focus({ preventScroll: true });
}

async function refresh() {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(30000) });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (!response.ok) return page.getElementById("problem")?.textContent ?? response.statusText;
  for (const [id, html] of sent) {
    const part = document.getElementById(id);
    const fresh = page.getElementById(id);
    if (fresh && fresh.innerHTML !== html && !isInUse(part)) swap(part, fresh);
  }
  return null;
}

async function keepLive() {
  const began = performance.now();
  if (!document.hidden) {
    const problem = await refresh().catch(() => "The dashboard does not answer.");
    stale.hidden = problem === null;
    stale.textContent = `This page is out of date. ${problem ?? ""}`;
  }
  // A slow page is asked for less often, so that watching never takes much of the engine.
  setTimeout(keepLive, Math.max(INTERVAL, 10 * Math.min(performance.now() - began, 1500)));
}

if (sent.size) {
  // A button that is swapped between press and release would lose the click.
  addEventListener("pointerdown", (event) => (isPressing = event.button === 0));
  for (const name of ["pointerup", "pointercancel", "blur"]) addEventListener(name, () => (isPressing = false));
  const address = new URL(location);
  address.searchParams.delete("done");
  history.replaceState(null, "", address);
  setTimeout(keepLive, INTERVAL);
}
