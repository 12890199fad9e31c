/** @typedef {typeof import("local:plugin/plugin")} Stage */

/** @type {Stage["describe"]} */
export const describe = () => ({
  name: "example",
  version: "0.1.0",
  consumes: ["batch"],
  publishes: [],
  shapes: [],
});

/** @type {Stage["check"]} */
export const check = () => [];

/**
 * An ack passes the message on, a hold keeps it back, and a reject ends its request.
 * @type {Stage["handle"]}
 */
export const handle = () => ({ tag: "ack" });
