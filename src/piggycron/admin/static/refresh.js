// Keeps the page current while something runs. It changes only what differs, so that the
// reader's scroll position, focus and typing stay as they are.
"use strict";

const RETRY_SECONDS = 15;
const SLOWEST_SECONDS = 30;

function isCounterpart(old, fresh) {
  return (
    old.nodeName === fresh.nodeName &&
    old.id === fresh.id &&
    old.dataset?.action === fresh.dataset?.action
  );
}

function update(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeType !== Node.ELEMENT_NODE) {
    old.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  updateChildren(old, fresh);
}

function updateChildren(old, fresh) {
  const unused = [...old.childNodes];
  const children = [...fresh.childNodes].map((child) => {
    const index = unused.findIndex((candidate) => isCounterpart(candidate, child));
    if (index < 0) return child;
    const [counterpart] = unused.splice(index, 1);
    update(counterpart, child);
    return counterpart;
  });
  unused.forEach((child) => child.remove());
  // Moving a node takes the focus from it, so the others are arranged around the one that has it.
  const anchor = children.find((child) => child.contains(document.activeElement));
  children.forEach((child, index) => {
    while (child === anchor && old.childNodes[index] !== anchor) old.childNodes[index].remove();
    if (old.childNodes[index] !== child) old.insertBefore(child, old.childNodes[index] ?? null);
  });
}

async function fetchPage() {
  const response = await fetch(location.href, { headers: { "Piggycron-Refresh": "1" } });
  return new DOMParser().parseFromString(await response.text(), "text/html");
}

async function refresh() {
  const warning = document.getElementById("out-of-date");
  if (document.hidden || String(getSelection())) return plan();
  const page = await fetchPage().catch(() => null);
  warning.hidden = Boolean(page?.getElementById("content")?.hasAttribute("data-current"));
  if (!warning.hidden) return setTimeout(refresh, RETRY_SECONDS * 1000);
  for (const id of ["tools", "content"]) {
    update(document.getElementById(id), page.getElementById(id));
  }
  plan();
}

function plan() {
  const seconds = document.getElementById("content").dataset.refresh;
  // A page left open slows down, since hosts ration a database's queries by the hour.
  const least = Math.min(performance.now() / 20, SLOWEST_SECONDS * 1000);
  if (seconds) setTimeout(refresh, Math.max(seconds * 1000, least));
}

// Back may bring a page out of the browser's memory, with a notice that is no longer true.
addEventListener("pageshow", (event) => {
  if (!event.persisted) return;
  document.getElementById("notice")?.remove();
  location.reload();
});
plan();
