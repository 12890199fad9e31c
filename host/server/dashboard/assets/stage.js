// A stage: what it waits for, its versions, and what an operator can do about either.

/** @import { Child } from "./dom.js" */
/** @import { Page, Visit } from "./parts.js" */
import { button } from "./actions.js";
import { Refusal, admin } from "./calls.js";
import { h } from "./dom.js";
import { lagTable } from "./messages.js";
import { ago, amount, badge, card, code, columns, conditions, empty, facts, figures, notice, oneLine, table, to, troubles } from "./parts.js";
import { pace } from "./pipeline.js";
import { link, number, since, version } from "./words.js";

/** @type {(visit: Visit) => Promise<Page>} */
export async function stage(visit) {
  const { path: [pipeline, name], scope } = visit;
  const own = visit.stages.find((stage) => stage.pipeline === pipeline && stage.name === name);
  if (!own) throw new Refusal({ code: "not_found", message: "There is no such stage." });
  const [{ lags }, more] = await Promise.all([
    admin("ListLags", { pipeline, stage: name, scope }),
    visit.me.scopes.length === 0 && own.serving ? admin("GetStage", { stage: `${pipeline}/${name}` }) : undefined,
  ]);
  const history = table(more?.history ?? [], (entry) => `${entry.atMs} ${entry.action}`, [
    ["When", (entry) => ago(entry.atMs)],
    ["What", (entry) => badge(entry.action, entry.action === "rollback" ? "warn" : "plain")],
    ["Version", (entry) => version(entry)],
    ["By", (entry) => entry.actor],
    ["*Detail", (entry) => oneLine(entry.reason)],
  ], "Nothing yet.");
  const differences = more?.differences.map(({ delivery, lines }) => [h("h3", {}, delivery), code(lines.join("\n"))]) ?? [];
  const counters = Object.entries(more?.counters ?? {}).sort();
  const dead = Number(own.deadLetters) > 0 ? to(number(own.deadLetters), ["dead-letters"], { pipeline, stage: name, scope }) : amount(0);
  return {
    title: name,
    above: [pipeline, link(["pipeline", pipeline])],
    badges: [scope && badge(`only in ${scope}`), ...conditions(own).map(([words, tone]) => badge(words, tone))],
    actions: pauseButtons(visit, own),
    body: [
      troubles(own).map(([words, tone, detail]) => detail && notice([h("b", {}, words), code(detail)], tone)),
      figures([
        ["Rate", pace([own]), `${number(own.handled)} since the start`],
        ["Pending", amount(own.pending), Number(own.oldestAtMs) > 0 && `the oldest for ${since(own.oldestAtMs)}`],
        ["Held", amount(own.held)],
        ["Retrying", amount(own.retrying)],
        ["Dead letters", dead],
      ]),
      card("Waiting partitions", lagTable(lags), own.consumes.slice(0, 4).map((key) => to(key, ["topic", pipeline, key], { scope }))),
      columns(serving(visit, own), trial(visit, own)),
      differences.length > 0 && card("Where the shadow differs", differences, "serving → shadow"),
      counters.length > 0 && card("Its own counts", facts(counters.map(([counter, count]) => [counter, number(count)]))),
      more && card("History", history),
    ],
  };
}

/** @type {(visit: Visit, stage: Api.Stage) => Child} */
function pauseButtons(visit, { pipeline, name, pauses, isHeld, retrying }) {
  const [stage, where] = [`${pipeline}/${name}`, visit.scope && ` in ${visit.scope}`];
  const places = pauses.map(({ scope, reason }) => `${scope || "everywhere"}${reason && ` (${reason})`}`);
  const isStopped = pauses.length > 0 || isHeld;
  return [
    (isStopped || Number(retrying) > 0) && button(visit, isStopped ? "Resume" : "Retry now", {
      role: "operate",
      question: isStopped ? `Resume ${name}${where}?` : `Try ${name}'s failing messages now?`,
      detail: places.length > 1 ? `This lifts ${places.length} pauses: ${places.join(", ")}.` : "",
      fields: places.length > 1 ? [["scope", "Only in this queue or scope"]] : [],
      run: ({ scope = "" }) => admin("ResumeStage", { stage, scope: scope || visit.scope }).then(() => `${name} is running${scope && ` in ${scope}`}.`),
    }),
    !pauses.some((pause) => !pause.scope && !pause.partition) && button(visit, "Pause", {
      role: "operate",
      question: `Pause ${name}${where}?`,
      detail: "Deliveries under way finish. The rest wait, in order, also across restarts.",
      fields: [["reason", "Reason"], ["scope", "Only in this queue or scope"]],
      run: ({ reason, scope }) => admin("PauseStage", { stage, reason, scope: scope || visit.scope }).then(() => `Paused ${name}.`),
    }),
  ];
}

/** @type {(visit: Visit, stage: Api.Stage) => Element} */
function serving(visit, { pipeline, name, serving, previous, probation }) {
  const rollBack = previous && button(visit, "Roll back", {
    role: "deploy",
    question: `Put ${version(previous)} back?`,
    detail: "What the newer version committed stays.",
    fields: [["reason", "Reason"]],
    run: ({ reason }) => admin("Rollback", { stages: [`${pipeline}/${name}`], reason, digest: serving?.digest }).then(() => `Rolled ${name} back.`),
  });
  const standing = probation && `${probation.passed} of ${probation.length} passed, ${probation.strikes} strikes`;
  return card("Serving", facts([...about(serving), ["Probation", standing], ["Before it", previous && version(previous)]]), rollBack);
}

/** @type {(visit: Visit, stage: Api.Stage) => Element} */
function trial(visit, { pipeline, name, trial }) {
  if (!trial) return card("On trial", empty(["No version is. Try one with ", h("code", {}, `stagehost stage deploy ${name} FILE --shadow`)]));
  const [{ shadow, canary, probation }, stages] = [trial, [`${pipeline}/${name}`]];
  const reach = canary && [...canary.scopes, ...(canary.percent > 0 ? [`${canary.percent} % of partitions`] : [])].join(", ");
  const shown = facts([
    ...about(trial.version),
    ["Shadow", shadow && `${number(shadow.same)} same, ${number(shadow.different)} different, ${number(shadow.skipped)} skipped`],
    ["Canary", reach && `${reach}: ${probation?.passed ?? 0} passed, ${probation?.strikes ?? 0} strikes`],
  ]);
  return card("On trial", shown, [
    button(visit, "Promote", {
      role: "deploy",
      question: `Put ${version(trial.version)} in service?`,
      detail: "It starts on probation, where its errors fall back on the version that serves now.",
      run: () => admin("Promote", { stages, digest: trial.version?.digest }).then(() => `Promoted ${name}.`),
    }),
    button(visit, "End trial", {
      role: "deploy",
      question: `End the trial of ${version(trial.version)}?`,
      run: () => admin("Abort", { stages, digest: trial.version?.digest }).then(() => "The trial is over."),
    }),
  ]);
}

/** @type {(own: Api.Version | undefined) => [string, Child][]} */
function about(own) {
  return [["Version", version(own)], ["From", own?.source], ["Deployed", own && [ago(own.deployedAtMs), `, by ${own.actor}`]]];
}
