// One request: why it waits or left, its builds with their logs, and its timeline.

/** @import { Child } from "./dom.js" */
/** @import { Page, Visit } from "./parts.js" */
import { button } from "./actions.js";
import { Refusal, admin, gateway, mergeQueue } from "./calls.js";
import { h } from "./dom.js";
import { card, code, columns, empty, facts, notice, statusBadge } from "./parts.js";
import { forecast, holdUps } from "./queue.js";
import { change, link, moment, plain, span } from "./words.js";

const LOG_CHARACTERS = 200_000;

/** @typedef {{ id: string, state: string, url?: string }} Build */

/** @type {(visit: Visit) => Promise<Page>} */
export async function request(visit) {
  const [queue, sqid] = visit.path;
  const [{ request: summary }, { events }] = await Promise.all([
    gateway("GetRequestSummaryByID", { queue, sqid }),
    gateway("GetRequestHistoryByID", { queue, sqid }),
  ]);
  const { status, lastError, metadata, changeUris, receivedAtMs } = /** @type {Api.RequestSummary} */ (summary);
  const hasEnded = ["landed", "error", "cancelled"].includes(status);
  const explained = hasEnded ? undefined : await mergeQueue("Explain", { queue });
  const place = explained?.requests.findIndex((own) => own.sqid === sqid) ?? -1;
  const standing = explained?.requests[place];

  const builds = buildsOf(events, standing, lastError);
  const chosen = [visit.query.build, blamed(lastError)].flatMap((id) => builds.filter((own) => own.id === id))[0] ?? builds.at(-1);
  const tabs = builds.map(({ id, state }) =>
    h("a.tab", { key: id, href: link(["request", queue, sqid], { build: id }), "aria-current": id === chosen?.id && "true" }, id, statusBadge(state)),
  );
  const about = facts([
    ["Change", changeUris.map((uri) => h("div", { title: uri }, change(uri)))],
    ["Received", moment(receivedAtMs)],
    ["Place", standing && `${place + 1}${standing.priority === "NORMAL" ? "" : `, ${standing.priority.toLowerCase()}`}`],
    ["Lands", standing && forecast(standing)],
    ["Revision", metadata.revision && h("code", {}, metadata.revision)],
  ]);
  const waitsFor = standing?.waitsFor ?? (status === "batched" ? "its turn, far back in the queue" : "the next stage");
  const why = {
    landed: notice("It has landed.", "good"),
    error: notice([h("b", {}, "Why it left"), code(plain(lastError))], "bad"),
    cancelled: notice(`It was cancelled${metadata.reason ? `: ${metadata.reason}` : "."}`, "plain"),
  }[status] ?? notice([`It waits for ${waitsFor}.`, lastError && code(plain(lastError))], "busy");
  return {
    title: sqid,
    above: [queue, link(["queue", queue])],
    badges: statusBadge(status),
    actions: hasEnded ? status !== "landed" && retryButton(visit) : cancelButton(visit),
    body: [
      why,
      explained && holdUps(visit, explained),
      columns(
        h("div.stack", {}, card("Request", about), card("Builds", chosen ? [h("div.tabs", {}, tabs), await log(queue, chosen)] : empty("It has had none."))),
        card("Timeline", h("ol.timeline", {}, events.map((event) => step(event, Number(receivedAtMs))))),
      ),
    ],
  };
}

/** @param {string} error */
function blamed(error) {
  return /^build (.+?) (?:failed|did not finish)/.exec(error)?.[1];
}

/** @type {(events: Api.HistoryEvent[], standing: Api.Standing | undefined, error: string) => Build[]} */
function buildsOf(events, standing, error) {
  /** @type {Map<string, Build>} */
  const builds = new Map();
  for (const { event, status, metadata: { build_id: id, build_url: url } } of events) {
    const state = event === "built" || status === "speculated" ? "passed" : "ended";
    if (id) builds.set(id, { id, state, url: url ?? builds.get(id)?.url });
  }
  const known = [...(standing?.builds ?? []), { buildId: blamed(error), state: "failed" }];
  for (const { buildId: id, state } of known) if (id) builds.set(id, { ...builds.get(id), id, state });
  return [...builds.values()];
}

/** @type {(queue: string, build: Build) => Promise<Element>} */
async function log(scope, { id, url }) {
  if (url) return empty(["It ran on hosted CI: ", /^https?:\/\//.test(url) ? h("a", { href: url, rel: "noreferrer" }, url) : url]);
  try {
    const { log } = await admin("GetRunLog", { pipeline: "merge-queue", scope, key: id });
    const cut = log.length > LOG_CHARACTERS ? "[stagehost logs prints what came before]\n" : "";
    return h("pre.log", { key: id, tabindex: 0, "aria-label": `The log of ${id}` }, cut + plain(log.slice(-LOG_CHARACTERS)) || "It has printed nothing.");
  } catch (error) {
    if (error instanceof Refusal && error.code !== "not_found") return empty(error.message);
    return empty("No running host has its log. It may have expired, or not have started.");
  }
}

/** @type {(event: Api.HistoryEvent, startMs: number) => Element} */
function step({ timestampMs, status, event, lastError, metadata }, startMs) {
  const detail = [metadata.build_id, metadata.reason, plain(lastError).split("\n")[0]].filter(Boolean).join(" · ");
  const tone = { landed: "good", error: "bad" }[status] ?? (event ? "plain" : "busy");
  const when = h("time", { title: moment(timestampMs) }, `+${span(Number(timestampMs) - startMs)}`);
  return h("li", {}, h(`span.dot.${tone}`), h("div", {}, h(event ? "span" : "b", {}, status || event), h("div.faint", {}, detail)), when);
}

/** @type {(visit: Visit) => Child} */
function cancelButton(visit) {
  const [queue, sqid] = visit.path;
  return button(visit, "Cancel request", {
    role: "submit",
    isDestructive: true,
    question: `Withdraw ${sqid}?`,
    detail: "A landing that is under way still goes through.",
    fields: [["reason", "Reason"]],
    run: ({ reason }) => gateway("Cancel", { queue, sqid, reason }).then(() => `Cancelling ${sqid}.`),
  });
}

/** @type {(visit: Visit) => Child} */
function retryButton(visit) {
  const [queue, sqid] = visit.path;
  return button(visit, "Retry", {
    role: "submit",
    question: `Queue ${sqid} again?`,
    detail: "The same change goes to the back of the queue, as a new request.",
    async run() {
      const [{ newSqid, reason }] = (await mergeQueue("Retry", { queue, sqids: [sqid] })).requests;
      if (!newSqid) throw new Error(`${sqid} is left out, as ${reason}.`);
      location.hash = link(["request", queue, newSqid]);
      return `Queued as ${newSqid}.`;
    },
  });
}
