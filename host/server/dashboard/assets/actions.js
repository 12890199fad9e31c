// Buttons that change something. Each asks first, and then says what came of it.

/** @import { Visit } from "./parts.js" */
import { admin } from "./calls.js";
import { h } from "./dom.js";
import { values } from "./parts.js";
import { counted } from "./words.js";

/** Sent to the window once something has changed. */
export const CHANGED = "stagehost-changed";
const TOAST_MS = 8000;

/**
 * @typedef {object} Action
 * @property {string} role
 * @property {string | (() => Promise<string>)} question
 * @property {string} [detail]
 * @property {[string, string][]} [fields] Each one's name and label.
 * @property {boolean} [isDestructive]
 * @property {(given: Record<string, string>) => Promise<string>} run It says what it did.
 */

/** Nothing, for someone who lacks the role. @type {(visit: Visit, label: string, action: Action) => Element | false} */
export function button({ me }, label, action) {
  const onclick = () => perform(label, action).catch((error) => toast(error.message, "bad"));
  return me.roles.includes(action.role) && h(action.isDestructive ? "button.danger" : "button", { key: label, type: "button", onclick }, label);
}

/** @type {(label: string, action: Action) => Promise<void>} */
async function perform(label, action) {
  const given = await ask(label, typeof action.question === "string" ? action.question : await action.question(), action);
  if (given) toast(await action.run(given).finally(() => dispatchEvent(new Event(CHANGED))), "good");
}

/** @type {(label: string, question: string, action: Action) => Promise<Record<string, string> | undefined>} */
function ask(label, question, { detail, fields = [], isDestructive }) {
  return new Promise((resolve) => {
    const onsubmit = (/** @type {Event} */ event) => {
      event.preventDefault();
      resolve(values(event));
      dialog.close();
    };
    const back = h("button", { type: "button", onclick: () => dialog.close(), autofocus: isDestructive && fields.length === 0 }, "Go back");
    const go = h(isDestructive ? "button.primary.danger" : "button.primary", { autofocus: !isDestructive && fields.length === 0 }, label);
    const inputs = fields.map(([name, text]) => h("label", {}, text, h("input", { name, autocomplete: "off" })));
    const form = h("form", { onsubmit }, h("h2", { id: "question" }, question), h("p", {}, detail), inputs, h("footer", {}, back, go));
    const dialog = /** @type {HTMLDialogElement} */ (h("dialog", { "aria-labelledby": "question" }, form));
    dialog.addEventListener("close", () => (dialog.remove(), resolve(undefined)));
    document.body.append(dialog);
    dialog.showModal();
  });
}

/** @type {(text: string, tone: string) => HTMLElement} */
function toast(text, tone) {
  const shown = h(`div.toast.${tone}`, {}, text);
  document.getElementById("toasts")?.append(shown);
  if (tone !== "busy") setTimeout(() => shown.remove(), TOAST_MS);
  return shown;
}

/**
 * Requeues or deletes messages. It counts them first, and then touches none that came later.
 * @type {(visit: Visit, label: string, verb: "Requeue" | "Delete", select: () => Api.Given<Api.Selection>, then?: string) => Element | false}
 */
export function repairButton(visit, label, verb, select, then) {
  const isDestructive = verb === "Delete";
  /** @type {Api.Given<Api.Selection>} */
  let selection = {};
  const noun = () => (selection.deadLetters ? "dead letter" : "message");
  return button(visit, label, {
    role: "operate",
    isDestructive,
    detail: isDestructive ? "This cannot be undone." : "Each goes back to the stage that failed on it, at the end of its partition.",
    async question() {
      selection = select();
      const { count, endOffset } = await admin("CountMessages", { selection, withInbox: isDestructive });
      selection.beforeOffset = endOffset;
      const limits = [selection.topic, selection.failedIn, selection.scope, selection.partition].filter(Boolean).join(", ");
      return `${verb} ${counted(count, noun())}${limits && ` (${limits})`}?`;
    },
    async run() {
      const [progress, skipped] = [toast("Working…", "busy"), /** @type {Api.Skipped[]} */ ([])];
      let count = 0;
      try {
        do {
          const done = await admin(isDestructive ? "PurgeMessages" : "RequeueMessages", { selection });
          [count, selection.afterOffset] = [count + Number(done.count), done.nextAfterOffset];
          skipped.push(...done.skipped);
          progress.textContent = `${counted(count, noun())} so far…`;
        } while (selection.afterOffset !== "0");
      } finally {
        progress.remove();
      }
      const outcome = `${verb}d ${counted(count, noun())}.`;
      if (skipped.length > 0) throw new Error(`${outcome} ${skipped.length} could not be, as ${skipped[0].reason}.`);
      if (then) location.hash = then;
      return outcome;
    },
  });
}
