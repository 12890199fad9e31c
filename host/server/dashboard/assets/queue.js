// A merge queue: its requests in order, the candidates being built, and how the last ones fared.

/** @import { Child } from "./dom.js" */
/** @import { Page, Visit } from "./parts.js" */
import { button } from "./actions.js";
import { mergeQueue } from "./calls.js";
import { candidateTree, waitChart } from "./candidates.js";
import { h } from "./dom.js";
import { ago, badge, card, empty, figures, notice, oneLine, statusBadge, table, to, troubles } from "./parts.js";
import { change, number, since, span, until } from "./words.js";

const ENDINGS_LISTED = 15;
const MOST_COUNTED = 10_000;

/** @type {(visit: Visit) => Promise<Page>} */
export async function queue(visit) {
  const queue = visit.path[0];
  const [explained, { open, openCount, ended }] = await Promise.all([mergeQueue("Explain", { queue }), mergeQueue("ListRequests", { queue })]);
  const standings = new Map(explained.requests.map((standing, place) => [standing.sqid, { ...standing, place }]));
  const rows = open.map((own) => ({ ...own, standing: standings.get(own.sqid) }));
  rows.sort((a, b) => (a.standing?.place ?? standings.size) - (b.standing?.place ?? standings.size));

  const id = (/** @type {Api.RequestBrief} */ own) => to(own.sqid, ["request", queue, own.sqid]);
  const changes = (/** @type {Api.RequestBrief} */ own) => oneLine(own.changeUris.map(change).join(", "));
  const waiting = table(rows, (own) => own.sqid, [
    ["Request", (own) => [id(own), own.standing && own.standing.priority !== "NORMAL" && badge(own.standing.priority.toLowerCase(), "warn")]],
    ["*Change", changes],
    ["Status", (own) => statusBadge(own.status)],
    ["*Waits for", (own) => oneLine(own.detail || (own.standing?.waitsFor ?? (own.status === "batched" ? "its turn" : "")))],
    ["#Age", (own) => since(own.receivedAtMs)],
    ["#Lands", (own) => own.standing && forecast(own.standing)],
  ], "The queue is empty.");
  const endings = table(ended.slice(0, ENDINGS_LISTED), (own) => own.sqid, [
    ["Request", id],
    ["*Change", changes],
    ["Ending", (own) => statusBadge(own.status)],
    ["*Why", (own) => oneLine(own.detail)],
    ["#Took", (own) => span(waited(own))],
    ["#When", (own) => ago(own.changedAtMs)],
  ], "No request has ended yet.");
  const [[median, p95], landed] = [waitTimes(ended), ended.filter((own) => own.status === "landed")];
  const names = new Map(open.map((own) => [own.sqid, own.changeUris.map(change).join(", ")]));
  const tree = explained.candidates.length > 0 ? h("div.scroller", {}, candidateTree(queue, explained.candidates, names)) : empty("Nothing is being built.");
  return {
    title: queue,
    badges: modeBadge(explained.mode),
    actions: modeButtons(visit, explained.mode),
    body: [
      holdUps(visit, explained),
      figures([
        ["In the queue", `${number(openCount)}${openCount >= MOST_COUNTED ? "+" : ""}`],
        ["Builds", `${explained.runningBuilds} of ${explained.budget}`, meter(explained)],
        ["Median wait", median === undefined ? "–" : span(median), p95 !== undefined && `${span(p95)} at the 95th percentile`],
        ["Landed", ended.length > 0 ? `${landed.length} of ${ended.length}` : "–", ended.length > 0 && "of the last to end"],
      ]),
      card("Candidates", tree, "Each is built on top of those to its left"),
      card("Requests", waiting, openCount > open.length && `The oldest ${open.length}`),
      card("Recent endings", [ended.length > 1 && waitChart(ended.toReversed(), waited), endings]),
    ],
  };
}

/** What holds the queue, or one of its stages. @type {(visit: Visit, explained: Api.ExplainResponse) => Element[]} */
export function holdUps({ stages, me, scope }, { notices }) {
  const query = me.scopes.length > 0 ? { scope } : {};
  const stuck = stages.filter((stage) => Number(stage.pending) > 0).flatMap((stage) => {
    const [words, tone, detail] = troubles(stage).find(([words]) => !words.includes("dead")) ?? [];
    return tone ? [notice([to(stage.name, ["stage", stage.pipeline, stage.name], query), ` · ${words}`, detail && oneLine(detail)], tone)] : [];
  });
  return [...notices.map((words) => notice(words[0].toUpperCase() + words.slice(1), "warn")), ...stuck];
}

/** @param {Api.Standing} standing */
export function forecast({ chance, likelyAtMs }) {
  const likely = `${Math.round(Math.min(99, Math.max(1, 100 * chance)))} %`;
  return Number(likelyAtMs) > 0 ? `in ${until(likelyAtMs)}, ${likely}` : likely;
}

/** @param {Api.Mode} mode */
export function modeBadge(mode) {
  return badge(mode.toLowerCase(), mode === "OPEN" ? "good" : "warn");
}

/** @type {(explained: Api.ExplainResponse) => Child} */
export function budget(explained) {
  return [meter(explained), ` ${explained.runningBuilds} of ${explained.budget}`];
}

/** The median and the 95th percentile of those that landed, if any did. @param {Api.RequestBrief[]} ended */
export function waitTimes(ended) {
  const times = ended.filter((own) => own.status === "landed").map(waited).sort((a, b) => a - b);
  return times.length > 0 ? [0.5, 0.95].map((share) => times[Math.ceil(share * times.length) - 1]) : [];
}

/** @param {Api.RequestBrief} request */
function waited({ receivedAtMs, changedAtMs }) {
  return Number(changedAtMs) - Number(receivedAtMs);
}

/** @param {Api.ExplainResponse} explained */
function meter({ runningBuilds, budget }) {
  return h("progress", { value: runningBuilds, max: budget, "aria-label": "The budget in use" });
}

/** @type {(visit: Visit, mode: Api.Mode) => Child} */
function modeButtons(visit, current) {
  const queue = visit.path[0];
  /** @type {[Api.Mode, string, string][]} */
  const modes = [
    ["OPEN", "Resume", "It takes requests, builds and lands again."],
    ["PAUSED", "Pause", "It still takes requests, but starts no build and lands nothing."],
    ["DRAINING", "Drain", "It takes no more requests, and finishes those that it has."],
  ];
  return modes.filter(([mode]) => mode !== current).map(([mode, label, detail]) => button(visit, label, {
    role: "operate",
    question: `${label} ${queue}?`,
    detail,
    fields: mode === "OPEN" ? [] : [["reason", "Reason, for those who wait"]],
    run: ({ reason }) => mergeQueue("SetMode", { queue, mode, reason }).then(() => `${queue} is ${mode.toLowerCase()}.`),
  }));
}
