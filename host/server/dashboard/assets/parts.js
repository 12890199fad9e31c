// The pieces that pages are made of.

/** @import { Child } from "./dom.js" */
import { h } from "./dom.js";
import { counted, link, moment, number, since, span } from "./words.js";

/** @typedef {"good" | "warn" | "bad" | "busy" | "plain"} Tone */

/**
 * What a page is drawn from.
 * @typedef {object} Visit
 * @property {string[]} path The parts of the address after the page's name.
 * @property {Record<string, string>} query
 * @property {Api.Identity} me
 * @property {Api.Pipeline[]} pipelines
 * @property {Api.Stage[]} stages
 * @property {string} countedMsAgo
 * @property {string} scope Empty for all.
 */

/** @typedef {{ title: string, above?: [string, string], badges?: Child, actions?: Child, body: Child }} Page */

/** @type {(text: string, tone?: Tone) => Element} */
export const badge = (text, tone = "plain") => h(`span.badge.${tone}`, {}, text);

/** @type {(text: Child, tone: Tone) => Element} */
export const notice = (text, tone) => h(`div.notice.${tone}`, {}, text);

/** @type {(text: Child) => Element} */
export const empty = (text) => h("p.empty", {}, text);

/** @type {(text: string) => Element} */
export const code = (text) => h("pre", { tabindex: 0 }, text);

/** @type {(text: string) => Element} */
export const oneLine = (text) => h("span.one-line", { title: text.slice(0, 1000) }, text.slice(0, 300));

/** @type {(text: Child, parts: string[], query?: Record<string, string | undefined>) => Element} */
export const to = (text, parts, query) => h("a", { href: link(parts, query) }, text);

/** @type {(atMs: string | number) => Element} */
export const ago = (atMs) => h("time", { title: moment(atMs) }, `${since(atMs)} ago`);

/** @type {(count: string | number, tone?: Tone) => Element} */
export const amount = (count, tone) =>
  Number(count) > 0 && tone ? badge(number(count), tone) : h(Number(count) > 0 ? "span" : "span.faint", {}, number(count));

/** @type {(title: string, body: Child, aside?: Child) => Element} */
export const card = (title, body, aside) =>
  h("section.card", { key: title }, h("header", {}, h("h2", {}, title), h("div.aside", {}, aside)), body);

/** @type {(...cards: Child[]) => Element} */
export const columns = (...cards) => h("div.columns", { key: "columns" }, ...cards);

/** @type {(figures: [string, Child, Child?][]) => Element} */
export const figures = (figures) =>
  h("dl.figures", {}, figures.map(([name, value, note]) => h("div", {}, h("dt", {}, name), h("dd", {}, value), h("dd.note", {}, note))));

/** Those without a value are left out. @type {(pairs: [string, Child][]) => Element} */
export const facts = (pairs) =>
  h("dl.facts", {}, pairs.filter(([, value]) => value).map(([name, value]) => [h("dt", {}, name), h("dd", {}, value)]));

/**
 * @template T
 * @param {T[]} rows
 * @param {(row: T) => string} key
 * @param {[string, (row: T) => Child][]} cells A heading that starts with `#` is for numbers, and one with `*` is wide.
 * @param {string} none What it says in place of a table with no rows.
 */
export function table(rows, key, cells, none) {
  if (rows.length === 0) return empty(none);
  const kind = (/** @type {string} */ heading) => ({ "#": "number", "*": "wide" })[heading[0]] ?? "";
  const head = cells.map(([heading]) => h(`th.${kind(heading)}`, { scope: "col" }, heading.replace(/^[#*]/, "")));
  const body = rows.map((row) => h("tr", { key: key(row) }, cells.map(([heading, cell]) => h(`td.${kind(heading)}`, {}, cell(row)))));
  return h("div.scroller", {}, h("table", {}, h("thead", {}, h("tr", {}, head)), h("tbody", {}, body)));
}

/**
 * A form that narrows the page by changing its address.
 * @type {(parts: string[], query: Record<string, string>, fields: [string, string][]) => Element}
 */
export function filters(parts, query, fields) {
  const onsubmit = (/** @type {Event} */ event) => {
    event.preventDefault();
    location.hash = link(parts, { ...query, before: undefined, ...values(event) });
  };
  const inputs = fields.map(([name, label]) => h("input", { name, value: query[name], placeholder: label, "aria-label": label }));
  return h("form.filters", { onsubmit, role: "search" }, inputs, h("button", {}, "Filter"));
}

/** @type {(submission: Event) => Record<string, string>} */
export function values(submission) {
  const data = new FormData(/** @type {HTMLFormElement} */ (submission.target));
  return Object.fromEntries([...data].map(([name, value]) => [name, String(value).trim()]));
}

/**
 * Links between the pages of a list.
 * @type {(parts: string[], query: Record<string, string>, next: string | undefined, labels?: string[]) => Child}
 */
export function pager(parts, query, next, [first, more] = ["← Newest", "Older →"]) {
  const links = [query.before && to(first, parts, { ...query, before: undefined }), next && to(more, parts, { ...query, before: next })];
  return links.some(Boolean) && h("footer", {}, links);
}

/** @type {(countedMsAgo: string) => Child} */
export const countedAgo = (countedMsAgo) => Number(countedMsAgo) >= 1000 && `Counted ${span(Number(countedMsAgo))} ago`;

/**
 * What is wrong with a stage or is being tried on it, worst first, each with its detail.
 * @type {(stage: Api.Stage) => [string, Tone, string][]}
 */
export function conditions(stage) {
  const pauses = stage.pauses.map(({ scope, partition, reason, pausedAtMs }) =>
    `For ${since(pausedAtMs)}${scope && `, in ${scope}`}${partition && `, partition ${partition}`}${reason && `: ${reason}`}`);
  /** @type {[unknown, string, Tone, string][]} */
  const all = [
    [!stage.serving, "no host", Number(stage.pending) > 0 ? "bad" : "plain", "Start one that runs this pipeline."],
    [stage.isHeld, "held for rejecting", "bad", stage.waitingFor],
    [!stage.isHeld && Number(stage.retrying), `${number(stage.retrying)} retrying`, "bad", stage.waitingFor],
    [pauses.length, "paused", "warn", pauses.join("\n")],
    [Number(stage.deadLetters), counted(stage.deadLetters, "dead letter"), "bad", ""],
    [stage.note, "rolled back", "warn", stage.note],
    [stage.trial, stage.trial?.shadow ? "shadow" : "canary", "busy", ""],
    [stage.probation, "on probation", "busy", ""],
  ];
  return all.flatMap(([holds, ...condition]) => (holds ? [condition] : []));
}

/** Those of them that someone should look at. @param {Api.Stage} stage */
export function troubles(stage) {
  return conditions(stage).filter(([, tone]) => tone === "bad" || tone === "warn");
}

/** @type {(status: string) => Element} */
export function statusBadge(status) {
  /** @type {Record<string, Tone>} */
  const tones = { landed: "good", error: "bad", cancelled: "plain", ended: "plain", cancelling: "warn", passed: "good", failed: "bad" };
  return badge(status, Object.hasOwn(tones, status) ? tones[status] : "busy");
}
