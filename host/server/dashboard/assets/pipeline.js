// A pipeline: its graph, its stages and its bridges.

/** @import { Page, Visit } from "./parts.js" */
import { Refusal, admin } from "./calls.js";
import { h } from "./dom.js";
import { graph } from "./graph.js";
import { amount, badge, card, conditions, countedAgo, oneLine, table, to } from "./parts.js";
import { number, since, version } from "./words.js";

const PACE_WINDOW_MS = 5000;

/** What each stage had handled, at each of the last few looks. @type {{ atMs: number, handled: Map<string, number> }[]} */
const looks = [];

/** @param {Api.Stage[]} stages */
export function notePace(stages) {
  const atMs = performance.now();
  looks.push({ atMs, handled: new Map(stages.map((own) => [`${own.pipeline}/${own.name}`, Number(own.handled)])) });
  while (looks.length > 2 && looks[0].atMs < atMs - PACE_WINDOW_MS) looks.shift();
}

/** Deliveries a second, of these stages together. @param {Api.Stage[]} stages */
export function pace(stages) {
  const [first, last] = [looks[0], looks[looks.length - 1]];
  if (!first || last.atMs - first.atMs < 500) return "…/s";
  const gains = stages.map(({ pipeline, name, handled }) => Number(handled) - (first.handled.get(`${pipeline}/${name}`) ?? Number(handled)));
  const rate = (1000 * gains.reduce((sum, gain) => sum + Math.max(0, gain), 0)) / (last.atMs - first.atMs);
  return `${rate > 0 && rate < 10 ? rate.toFixed(1) : number(Math.round(rate))}/s`;
}

/** @type {(visit: Visit) => Promise<Page>} */
export async function pipeline(visit) {
  const found = visit.pipelines.find((own) => own.name === visit.path[0]);
  if (!found) throw new Refusal({ code: "not_found", message: "There is no such pipeline." });
  const stages = visit.stages.filter((own) => own.pipeline === found.name);
  const bridges = visit.me.scopes.length > 0 ? [] : (await admin("ListBridges", {})).bridges.filter((own) => own.pipeline === found.name);

  const stageTable = table(stages, (own) => own.name, [
    ["Stage", (own) => to(own.name, ["stage", own.pipeline, own.name])],
    ["Version", (own) => h("span.faint", {}, version(own.serving))],
    ["#Rate", (own) => pace([own])],
    ["#Pending", (own) => amount(own.pending)],
    ["#Held", (own) => amount(own.held)],
    ["State", (own) => conditions(own).map(([words, tone]) => badge(words, tone))],
    ["*Waits for", (own) => oneLine(own.waitingFor)],
  ], "It has no stages.");
  const bridgeTable = table(bridges, (own) => own.name, [
    ["Bridge", (own) => own.name],
    ["Carries", (own) => (own.receive.length > 0 ? `${own.receive.join(", ")} in` : `${own.send.join(", ")} out`)],
    ["#Moved", (own) => amount(Number(own.sentHappy) + Number(own.sentBySweep) + Number(own.received))],
    ["#Waiting", (own) => (Number(own.pending) > 0 ? `${number(own.pending)}, for ${since(own.oldestCreatedAtMs)}` : amount(0))],
    ["#Dead letters", (own) => amount(own.deadLetters, "bad")],
    ["*Trouble", (own) => oneLine(own.trouble)],
  ], "");
  const everyRoute = h("label.check", {}, h("input", { type: "checkbox", id: "every-route" }), "Show every route");
  const key = h("footer.faint", {}, "Point at a stage, or tab to it, for all that it feeds. A dashed line goes through another pipeline.");
  return {
    title: found.name,
    badges: badge("pipeline"),
    body: [
      card("Flow", [h("div.scroller", {}, graph(visit, found, pace)), key], [countedAgo(visit.countedMsAgo), everyRoute]),
      bridges.length > 0 && card("Bridges", bridgeTable),
      card("Stages", stageTable),
    ],
  };
}
