// Calls the daemon. A session is kept in this origin's storage and sent as a header, so no other site, and no
// other port of this machine, can make a browser send it.

const SESSION = "stagehost-session";

export class Refusal extends Error {
  /** @type {string} */
  code;

  /** @param {{ code: string, message: string }} status */
  constructor({ code, message }) {
    super(message);
    this.code = code;
  }
}

/** @type {Api.Caller<Api.Admin>} */
export const admin = (method, request) => call("stagehost.admin.v1.Admin", method, request);
/** @type {Api.Caller<Api.MergeQueue>} */
export const mergeQueue = (method, request) => call("stagehost.queue.v1.MergeQueue", method, request);
/** @type {Api.Caller<Api.SubmitQueueGateway>} */
export const gateway = (method, request) => call("uber.submitqueue.gateway.SubmitQueueGateway", method, request);

/** @param {string} token It is not kept. */
export async function signIn(token) {
  localStorage.setItem(SESSION, (await call("stagehost.admin.v1.Admin", "SignIn", {}, token)).session);
}

export async function signOut() {
  await admin("SignOut", {}).finally(() => localStorage.removeItem(SESSION));
}

export function hasSession() {
  return localStorage.getItem(SESSION) !== null;
}

/**
 * @param {string} service
 * @param {string} method
 * @param {object} request
 */
async function call(service, method, request, token = localStorage.getItem(SESSION)) {
  const headers = new Headers({ "content-type": "application/json", "stagehost-defaults": "1" });
  if (token) headers.set("authorization", `Bearer ${encodeURI(token)}`);
  const away = () => Promise.reject(new Refusal({ code: "unavailable", message: "The daemon cannot be reached." }));
  const body = JSON.stringify(request);
  const response = await fetch(`${service}/${method}`, { method: "POST", headers, body }).catch(away);
  const reply = await response.json().catch(away);
  if (!response.ok) throw new Refusal(reply);
  return reply;
}
