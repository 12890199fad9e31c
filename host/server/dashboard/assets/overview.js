// What needs an operator, and how each queue and pipeline is doing.

/** @import { Child } from "./dom.js" */
/** @import { Page, Tone, Visit } from "./parts.js" */
import { admin, mergeQueue } from "./calls.js";
import { h } from "./dom.js";
import { amount, badge, card, countedAgo, oneLine, pager, table, to, troubles } from "./parts.js";
import { pace } from "./pipeline.js";
import { budget, modeBadge, waitTimes } from "./queue.js";
import { number, since, span } from "./words.js";

const QUEUES_AT_ONCE = 12;
/** A message that has waited this long is stuck, unless something else explains it. */
const STUCK_MS = 60_000;

/** @typedef {{ subject: Element, words: string, tone: Tone, detail: string }} Worry */

/** @type {(visit: Visit) => string[]} */
export function queuesOf({ pipelines }) {
  const declared = pipelines.find(({ stages }) => stages.some(({ service }) => service === "stagehost.queue.v1.MergeQueue"));
  return declared?.scopes.filter((name) => !name.includes("*")) ?? [];
}

/** @type {(visit: Visit) => Promise<Page>} */
export async function overview(visit) {
  const { stages, pipelines, me, query } = visit;
  const names = queuesOf(visit).filter((name) => name >= (query.before ?? ""));
  const [queues, bridges] = await Promise.all([
    Promise.all(names.slice(0, QUEUES_AT_ONCE).map(glance)),
    me.scopes.length === 0 ? admin("ListBridges", {}).then((own) => own.bridges) : [],
  ]);
  /** @type {Worry[]} */
  const worries = [
    ...stages.flatMap(worriesOf),
    ...bridges.filter((own) => own.trouble).map((own) => worry(to(own.name, ["pipeline", own.pipeline]), "bridge failing", "bad", own.trouble)),
    ...queues.flatMap(({ name, notices }) => notices.map((words) => worry(to(name, ["queue", name]), "queue held", "warn", words))),
  ].sort((a, b) => Number(b.tone === "bad") - Number(a.tone === "bad"));

  const attention = table(worries, (own) => `${own.subject.textContent} ${own.words}`, [
    ["Where", (own) => own.subject],
    ["What", (own) => badge(own.words, own.tone)],
    ["*Detail", (own) => oneLine(own.detail)],
  ], "Nothing. No stage is failing, paused or behind.");
  const queueTable = table(queues, (own) => own.name, [
    ["Queue", (own) => to(own.name, ["queue", own.name])],
    ["State", ({ explained }) => explained && modeBadge(explained.mode)],
    ["#Waiting", ({ listed }) => listed && amount(listed.openCount)],
    ["Builds", ({ explained }) => explained && budget(explained)],
    ["#Median wait", ({ listed }) => listed && waitTimes(listed.ended).map(span)[0]],
    ["#Last ending", ({ listed }) => listed?.ended[0] && `${since(listed.ended[0].changedAtMs)} ago`],
  ], "");
  const within = (/** @type {Api.Pipeline} */ own) => stages.filter((stage) => stage.pipeline === own.name);
  /** @type {(field: "pending" | "held" | "retrying" | "deadLetters", tone?: Tone) => (own: Api.Pipeline) => Child} */
  const sum = (field, tone) => (own) => amount(within(own).reduce((total, stage) => total + Number(stage[field]), 0), tone);
  const pipelineTable = table(pipelines, (own) => own.name, [
    ["Pipeline", (own) => to(own.name, ["pipeline", own.name])],
    ["#Stages", (own) => number(own.stages.length)],
    ["#Rate", (own) => pace(within(own))],
    ["#Pending", sum("pending")],
    ["#Held", sum("held")],
    ["#Retrying", sum("retrying", "bad")],
    ["#Dead letters", sum("deadLetters", "bad")],
  ], "The daemon has no pipelines.");
  const more = pager([], query, names[QUEUES_AT_ONCE], ["← First", "More →"]);
  return {
    title: "Overview",
    body: [
      card("Needs attention", attention),
      queues.length > 0 && card("Queues", [queueTable, more]),
      card("Pipelines", pipelineTable, h("span", {}, countedAgo(visit.countedMsAgo))),
    ],
  };
}

/** A queue whose own stage is broken must not hide the page that says so. @param {string} queue */
async function glance(queue) {
  try {
    const [explained, listed] = await Promise.all([mergeQueue("Explain", { queue }), mergeQueue("ListRequests", { queue })]);
    return { name: queue, explained, listed, notices: explained.notices };
  } catch (error) {
    return { name: queue, notices: [/** @type {Error} */ (error).message] };
  }
}

/** @type {(subject: Element, words: string, tone: Tone, detail: string) => Worry} */
const worry = (subject, words, tone, detail) => ({ subject, words, tone, detail });

/** @type {(stage: Api.Stage) => Worry[]} */
function worriesOf(stage) {
  const { pipeline, name, pending, oldestAtMs } = stage;
  const found = troubles(stage);
  if (found.length === 0 && Number(oldestAtMs) > 0 && Date.now() - Number(oldestAtMs) > STUCK_MS) {
    found.push(["behind", "warn", `${number(pending)} pending, the oldest for ${since(oldestAtMs)}. ${stage.waitingFor}`]);
  }
  const subject = (/** @type {string} */ words) => words.includes("dead letter")
    ? to(`${pipeline} / ${name}`, ["dead-letters"], { pipeline, stage: name })
    : to(`${pipeline} / ${name}`, ["stage", pipeline, name]);
  return found.map(([words, tone, detail]) => worry(subject(words), words, tone, detail));
}
