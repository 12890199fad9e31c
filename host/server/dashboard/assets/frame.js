// What surrounds every page, and the form for signing in.

/** @import { Child } from "./dom.js" */
/** @import { Page, Visit } from "./parts.js" */
import { CHANGED } from "./actions.js";
import { hasSession, signIn, signOut } from "./calls.js";
import { h } from "./dom.js";
import { queuesOf } from "./overview.js";
import { badge, conditions, notice, values } from "./parts.js";
import { link, number } from "./words.js";

const THEME = "stagehost-theme";
const THEMES = ["system", "light", "dark"];
const MOST_QUEUES = 8;

let signInTrouble = "";

/** @type {(visit: Visit, address: string, page: Page, trouble: Child) => Child} */
export function frame(visit, address, { title, above, badges, actions, body }, trouble) {
  const heading = h("div", {}, above && h("a.above", { href: above[1] }, above[0]), h("div.title", {}, h("h1", {}, title), badges));
  return [
    h("button.skip", { onclick: () => document.querySelector("main")?.focus() }, "Skip to the page"),
    navigation(visit, address, !trouble),
    h("main", { key: address, tabindex: -1 }, trouble, h("header", {}, heading, h("div.actions", {}, actions)), body),
  ];
}

/** @type {(visit: Visit, address: string, isLive: boolean) => Element} */
function navigation(visit, address, isLive) {
  const { me, pipelines, stages } = visit;
  /** @type {(text: string, parts: string[], mark?: Child) => Element} */
  const item = (text, parts, mark) =>
    h("a", { key: link(parts), href: link(parts), "aria-current": address.split("?")[0] === link(parts) && "page" }, h("span", {}, text), mark);
  const isAiling = (/** @type {string} */ name) =>
    stages.some((stage) => stage.pipeline === name && conditions(stage).some(([, tone]) => tone === "bad"));
  const [queues, dead] = [queuesOf(visit), stages.reduce((sum, stage) => sum + Number(stage.deadLetters), 0)];
  const seesAll = me.scopes.length === 0;
  return h(
    "nav",
    { "aria-label": "Pages" },
    brand(),
    item("Overview", []),
    queues.length > 0 && h("h2", {}, "Queues"),
    queues.slice(0, MOST_QUEUES).map((name) => item(name, ["queue", name])),
    h("h2", {}, "Pipelines"),
    pipelines.map(({ name }) => item(name, ["pipeline", name], isAiling(name) && h("span.dot.bad", { role: "img", "aria-label": "in trouble" }))),
    h("h2", {}, "Daemon"),
    item("Topics", ["topics"]),
    item("Dead letters", ["dead-letters"], dead > 0 && badge(number(dead), "bad")),
    seesAll && item("Hosts", ["hosts"]),
    seesAll && me.roles.includes("operate") && item("Audit log", ["audit"]),
    h(
      "footer",
      {},
      h("p", {}, h(`span.dot.${isLive ? "good" : "bad"}`), `${isLive ? "Live" : "Out of touch"} · ${me.version}`),
      h("p", { title: me.roles.join(", ") }, `Signed in as ${me.name}`),
      h("div.actions", {}, h("button", { onclick: nextTheme }, `Theme: ${theme()}`), hasSession() && h("button", { onclick: leave }, "Sign out")),
    ),
  );
}

export function signInForm() {
  const onsubmit = async (/** @type {Event} */ event) => {
    event.preventDefault();
    signInTrouble = await signIn(values(event).token).then(
      () => "",
      (error) => (error.code === "unauthenticated" ? "That token is wrong, or has expired or been revoked." : error.message),
    );
    dispatchEvent(new Event(CHANGED));
  };
  const input = h("input", { name: "token", type: "password", required: true, autofocus: true, autocomplete: "current-password" });
  const hint = h("p", {}, h("code", {}, "stagehost token"), " prints the administrator's. The session lasts twelve hours.");
  const trouble = h("div", { role: "alert" }, signInTrouble && notice(signInTrouble, "bad"));
  const form = h("form.card", { onsubmit }, brand(), h("h1", {}, "Sign in"), trouble, h("label", {}, "Token", input), h("button.primary", {}, "Sign in"), hint);
  return h("main.alone", { key: "sign-in" }, form);
}

function brand() {
  return h("div.brand", {}, h("img", { src: "assets/icon.svg", alt: "" }), "Stagehost");
}

function leave() {
  signOut().finally(() => dispatchEvent(new Event(CHANGED)));
}

function theme() {
  return (document.documentElement.dataset.theme = localStorage.getItem(THEME) ?? THEMES[0]);
}

function nextTheme() {
  localStorage.setItem(THEME, THEMES[(THEMES.indexOf(theme()) + 1) % THEMES.length]);
  dispatchEvent(new Event(CHANGED));
}

theme();
