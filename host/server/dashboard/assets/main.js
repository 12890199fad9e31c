// Draws the page that the address names, and draws it again every second.

/** @import { Child } from "./dom.js" */
/** @import { Page, Visit } from "./parts.js" */
import { CHANGED } from "./actions.js";
import { Refusal, admin } from "./calls.js";
import { morph, h } from "./dom.js";
import { frame, signInForm } from "./frame.js";
import { audit, hosts } from "./hosts.js";
import { deadLetters, message, topic, topics } from "./messages.js";
import { overview } from "./overview.js";
import { notice } from "./parts.js";
import { notePace, pipeline } from "./pipeline.js";
import { queue } from "./queue.js";
import { request } from "./request.js";
import { stage } from "./stage.js";

const REFRESH_MS = 1000;

/** @type {Map<string, (visit: Visit) => Promise<Page>>} */
const PAGES = new Map(
  Object.entries({ "": overview, queue, request, pipeline, stage, topics, topic, "dead-letters": deadLetters, message, hosts, audit }),
);

/** The last page that could be drawn. @type {{ address: string, visit: Visit, page: Page } | undefined} */
let shown;
/** Counts the attempts to draw, so that a slow one does not cover a later one. */
let turn = 0;
let timer = 0;

async function refresh() {
  const [own, address] = [++turn, location.hash || "#/"];
  clearTimeout(timer);
  /** @type {Child} */
  let trouble;
  try {
    const loaded = await load(address);
    if (own !== turn) return;
    shown = { address, ...loaded };
  } catch (error) {
    if (own !== turn) return;
    if (error instanceof Refusal && error.code === "unauthenticated") {
      shown = undefined;
      return draw(signInForm(), "Sign in");
    }
    trouble = notice(`${/** @type {Error} */ (error).message} ${shown ? "What you see may be out of date." : ""}`, "bad");
  }
  if (shown) draw(frame(shown.visit, shown.address, shown.page, trouble), shown.page.title);
  else draw(h("main.alone", {}, trouble), "Trouble");
  if (!document.hidden) timer = setTimeout(refresh, REFRESH_MS);
}

/** @param {string} address */
async function load(address) {
  const url = new URL(address.slice(1), location.origin);
  const [name, ...path] = url.pathname.slice(1).split("/").map(decodeURIComponent);
  const query = Object.fromEntries(url.searchParams);
  const [me, { pipelines }] = await Promise.all([admin("WhoAmI", {}), admin("GetWiring", {})]);
  // Someone who is limited to some scopes sees one at a time.
  const named = name === "queue" || name === "request" ? path[0] : query.scope;
  const scope = named ?? (me.scopes.length > 0 ? (pipelines.flatMap((own) => own.scopes)[0] ?? me.scopes[0]) : "");
  /** @type {Visit} */
  const visit = { path, query, me, pipelines, scope, stages: [], countedMsAgo: "0" };
  try {
    Object.assign(visit, await admin("ListStages", { scope }));
    notePace(visit.stages);
    const page = PAGES.get(name);
    return { visit, page: page ? await page(visit) : missing("There is no such page.") };
  } catch (error) {
    const isLasting = error instanceof Refusal && ["not_found", "permission_denied", "invalid_argument"].includes(error.code);
    if (!isLasting) throw error;
    return { visit, page: missing(error.message) };
  }
}

/** @type {(why: string) => Page} */
const missing = (why) => ({ title: "Nothing to show", body: notice(why, "warn") });

/** @type {(content: Child, title: string) => void} */
function draw(content, title) {
  const before = document.querySelector("main");
  morph(/** @type {Element} */ (document.getElementById("app")), h("div", {}, content));
  document.title = `${title} · Stagehost`;
  const main = document.querySelector("main");
  if (main !== before) {
    scrollTo(0, 0);
    const first = /** @type {HTMLElement | null} */ (main?.querySelector("[autofocus]"));
    // On a fresh load the keyboard starts at the top, and after a link at the new page.
    (first ?? (before ? main : null))?.focus({ preventScroll: true });
  }
}

for (const event of ["hashchange", "visibilitychange", CHANGED]) addEventListener(event, refresh);
refresh();
