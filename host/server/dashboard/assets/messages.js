// Topics, their messages, and dead letters.

/** @import { Child } from "./dom.js" */
/** @import { Page, Visit } from "./parts.js" */
import { repairButton } from "./actions.js";
import { Refusal, admin } from "./calls.js";
import { h } from "./dom.js";
import { ago, amount, badge, card, code, countedAgo, facts, figures, filters, oneLine, pager, table, to } from "./parts.js";
import { counted, link, moment, number, plain, pretty, since, span, waiting } from "./words.js";

const PAGE = { limit: 50, newestFirst: true, payloadBytes: 300 };
const PAYLOAD_BYTES = 256 * 1024;

/** @typedef {{ stage: string, reason: string, attempts: number, failed_at_ms: number, subjects?: unknown, detail?: unknown }} Failure */

/** @type {(visit: Visit) => Promise<Page>} */
export async function topics({ scope, pipelines }) {
  const [{ topics, countedMsAgo }, { lags }] = await Promise.all([admin("ListTopics", { scope }), admin("ListLags", { scope })]);
  const used = topics.filter((own) => own.subscribers.length > 0 || Number(own.stored) + Number(own.deadLetters) > 0);
  const cards = pipelines.map(({ name }) => card(name, table(used.filter((own) => own.pipeline === name), (own) => own.key, [
    ["*Topic", (own) => to(own.key, ["topic", name, own.key])],
    ["*Read by", (own) => own.subscribers.join(", ")],
    ["#Stored", (own) => amount(own.stored)],
    ["#Pending", (own) => amount(own.pending)],
    ["#Dead letters", (own) => amount(own.deadLetters, "bad")],
  ], "It has no topics."), countedAgo(countedMsAgo)));
  return { title: "Topics", body: [card("Waiting longest", lagTable(lags.slice(0, 10))), ...cards] };
}

/** @type {(visit: Visit) => Promise<Page>} */
export async function topic(visit) {
  const { path: [pipeline, topic], query, scope } = visit;
  if (topic.endsWith("_dlq")) return deadLetters({ ...visit, query: { ...query, pipeline, topic } });
  const [here, selection] = [["topic", pipeline, topic], { pipeline, topic, scope, partition: query.partition, id: query.id }];
  const [stats, { messages, mayHaveMore }] = await Promise.all([
    admin("GetTopic", { pipeline, topic, scope }),
    admin("ListMessages", { ...PAGE, selection: { ...selection, beforeOffset: query.before } }),
  ]);
  const own = /** @type {Api.Topic} */ (stats.topic);
  const listed = table(messages, (own) => own.offset, [
    ["Published", (own) => open(own, ago(own.publishedAtMs))],
    ["Scope", (own) => oneLine(own.scope)],
    ["Partition", (own) => oneLine(own.partition)],
    ["State", ({ waits }) => (waits.length > 0 ? waits.map(waitBadge) : h("span.faint", {}, "settled"))],
    ["*Payload", (own) => h("code", {}, oneLine(own.payload))],
  ], "No such message is stored.");
  const dead = Number(own.deadLetters) > 0 ? to(number(own.deadLetters), ["dead-letters"], { pipeline, topic, scope }) : amount(0);
  return {
    title: topic,
    above: ["Topics", link(["topics"])],
    badges: [badge(pipeline), h("code.faint", {}, own.message)],
    actions: messages.length > 0 && repairButton(visit, "Purge", "Delete", () => ({ ...selection })),
    body: [
      figures([
        ["Stored", amount(own.stored), `kept for ${span(Number(stats.retentionMs))} once settled`],
        ["Pending", amount(own.pending), own.subscribers.join(", ")],
        ["Partitions", amount(stats.partitions), Number(own.stored) > 10_000 && "among the latest 10,000"],
        ["Dead letters", dead],
      ]),
      card(
        "Messages",
        [listed, pager(here, query, mayHaveMore ? messages.at(-1)?.offset : undefined)],
        filters(here, query, [["scope", "Scope"], ["partition", "Partition"], ["id", "Id"]]),
      ),
    ],
  };
}

/** @type {(visit: Visit) => Promise<Page>} */
export async function deadLetters(visit) {
  const { query, scope } = visit;
  const selection = { deadLetters: true, scope, pipeline: query.pipeline, topic: query.topic, failedIn: query.stage };
  const { messages, mayHaveMore } = await admin("ListMessages", { ...PAGE, selection: { ...selection, beforeOffset: query.before } });
  const ticked = () => {
    const offsets = [...document.querySelectorAll("input[name=offset]:checked")].map((box) => box.getAttribute("value") ?? "");
    if (offsets.length === 0) throw new Error("Tick some dead letters first.");
    return { ...selection, offsets };
  };
  const mayOperate = visit.me.roles.includes("operate");
  const listed = table(messages, (own) => own.offset, [
    ["", (own) => mayOperate && h("input", { type: "checkbox", name: "offset", value: own.offset, "aria-label": `The dead letter at ${own.offset}` })],
    ["Failed", (own) => open(own, ago(failureOf(own).failed_at_ms))],
    ["Topic", (own) => `${own.pipeline} / ${sourceOf(own)}`],
    ["Stage", (own) => failureOf(own).stage],
    ["Scope", (own) => oneLine(own.scope)],
    ["*Reason", (own) => open(own, oneLine(plain(failureOf(own).reason)))],
  ], "There are no such dead letters.");
  const narrowed = [query.pipeline, query.topic].filter(Boolean).map((name) => badge(name));
  const chosen = mayOperate && messages.length > 0 &&
    h("footer.actions", {}, repairButton(visit, "Requeue ticked", "Requeue", ticked), repairButton(visit, "Delete ticked", "Delete", ticked));
  return {
    title: "Dead letters",
    badges: narrowed,
    actions: messages.length > 0 && [
      repairButton(visit, "Requeue all", "Requeue", () => ({ ...selection })),
      repairButton(visit, "Delete all", "Delete", () => ({ ...selection })),
    ],
    body: card(
      "Newest first",
      [listed, chosen, pager(["dead-letters"], query, mayHaveMore ? messages.at(-1)?.offset : undefined)],
      filters(["dead-letters"], query, [["stage", "Stage"], ["scope", "Scope"]]),
    ),
  };
}

/** @type {(visit: Visit) => Promise<Page>} */
export async function message(visit) {
  const { path: [pipeline, topic, offset], scope } = visit;
  const selection = { pipeline, topic, scope, offsets: [offset], deadLetters: topic.endsWith("_dlq") };
  const [own] = (await admin("ListMessages", { selection, payloadBytes: PAYLOAD_BYTES })).messages;
  if (!own) throw new Refusal({ code: "not_found", message: "That message is gone. It was requeued, purged, or kept for long enough." });
  const failure = own.failure ? failureOf(own) : undefined;
  const back = failure ? link(["dead-letters"]) : link(["topic", pipeline, topic]);
  const about = facts([
    ["Topic", to(`${pipeline} / ${sourceOf(own)}`, ["topic", pipeline, sourceOf(own)])],
    ["Scope", own.scope],
    ["Partition", own.partition],
    ["Id", own.id],
    ["Offset", h("code", {}, own.offset)],
    ["Published", moment(own.publishedAtMs)],
    ...Object.entries(own.metadata).sort(),
  ]);
  const waits = own.waits.map((wait) => [h("h3", {}, to(wait.stage, ["stage", pipeline, wait.stage], { scope: visit.me.scopes.length > 0 ? own.scope : "" })), code(plain(waiting(wait)))]);
  const extra = failure && [failure.subjects, failure.detail].map((part) => part !== undefined && code(JSON.stringify(part, null, 2)));
  return {
    title: failure ? "Dead letter" : "Message",
    above: [failure ? "Dead letters" : topic, back],
    actions: [
      failure && repairButton(visit, "Requeue", "Requeue", () => ({ ...selection }), back),
      repairButton(visit, "Delete", "Delete", () => ({ ...selection }), back),
    ],
    body: [
      failure && card("Failure", [code(plain(failure.reason)), extra], [`In ${failure.stage}, after ${counted(failure.attempts, "attempt")}`, ago(failure.failed_at_ms)]),
      waits.length > 0 && card("Not settled by", waits),
      card("Payload", code(pretty(own.payload)), new Blob([own.payload]).size > PAYLOAD_BYTES - 4 && "Its start; stagehost topic peek prints all of it"),
      card("Envelope", about),
    ],
  };
}

/** @param {Api.Lag[]} lags */
export function lagTable(lags) {
  return table(lags, (own) => `${own.oldestOffset} ${own.wait?.stage}`, [
    ["Topic", (own) => to(own.topic, ["message", own.pipeline, own.topic, own.oldestOffset], { scope: own.scope })],
    ["Stage", (own) => own.wait && waitBadge(own.wait)],
    ["Scope", (own) => oneLine(own.scope)],
    ["Partition", (own) => oneLine(own.partition)],
    ["#Pending", (own) => amount(own.pending)],
    ["#For", (own) => since(own.oldestAtMs)],
    ["*The oldest", (own) => own.wait && oneLine(plain(waiting(own.wait)))],
  ], "Nothing is waiting.");
}

/** @param {Api.Wait} wait */
function waitBadge({ stage, failures }) {
  return badge(stage, failures > 0 ? "bad" : "busy");
}

/** @type {(message: Api.Message, text: Child) => Element} */
function open({ pipeline, topic, offset, scope }, text) {
  return to(text, ["message", pipeline, topic, offset], { scope });
}

/** @type {(letter: Api.Message) => Failure} */
function failureOf({ failure }) {
  return JSON.parse(failure);
}

/** @param {Api.Message} message */
function sourceOf({ topic }) {
  return topic.replace(/_dlq$/, "");
}
