import * as metrics from "stagehost:stage/metrics@0.1.0";
import * as settings from "stagehost:stage/settings@0.1.0";
import * as state from "stagehost:stage/state@0.1.0";

/** @typedef {typeof import("local:plugin/plugin")} Stage */

/** @type {Stage["describe"]} */
export const describe = () => ({
  name: "example",
  version: "0.1.0",
  consumes: ["placed"],
  publishes: ["counted"],
  shapes: [],
});

/** @type {Stage["check"]} */
export const check = () => [];

/** @type {Stage["handle"]} */
export const handle = (delivery, payload) => {
  if (payload.tag !== "placed") return { tag: "ack" };
  const { customer, items } = payload.val;
  if (items > JSON.parse(settings.get() ?? "{}").most_items) {
    return { tag: "reject", val: { reason: "too many items", retry: false, subjects: [] } };
  }
  const key = `total/${customer}`;
  const total = JSON.parse(state.get(key) ?? "0") + items;
  state.put(key, JSON.stringify(total));
  metrics.add("orders", 1n);
  const envelope = { partition: customer, delayMs: 0, metadata: [] };
  return { tag: "publish", val: [{ payload: { tag: "counted", val: { customer, total } }, envelope }] };
};
