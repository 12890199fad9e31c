// The hosts with their shards, and the audit log.

/** @import { Page, Visit } from "./parts.js" */
import { button } from "./actions.js";
import { admin } from "./calls.js";
import { h } from "./dom.js";
import { ago, badge, card, filters, oneLine, pager, table } from "./parts.js";
import { span } from "./words.js";

const SHARDS = 64;
const COLOURS = 6;
const AUDIT_PAGE = 100;

/** @type {(visit: Visit) => Promise<Page>} */
export async function hosts(visit) {
  const { hosts } = await admin("ListHosts", {});
  const colour = (/** @type {Api.Host | undefined} */ host) => (host ? `host-${hosts.indexOf(host) % COLOURS}` : "unowned");
  const evict = (/** @type {Api.Host} */ { name }) => button(visit, "Evict", {
    role: "operate",
    isDestructive: true,
    question: `Take the shards of ${name}?`,
    detail: "Do this only if it is dead. Otherwise they move by themselves once its leases expire.",
    run: () => admin("EvictHost", { name }).then(() => `Evicted ${name}.`),
  });
  const share = (/** @type {Api.HostedPipeline} */ { name, shards, takesShards }) =>
    takesShards ? badge(`${name} ${shards}`) : badge(`${name}, standing aside`, "warn");
  const listed = table(hosts, (host) => host.name, [
    ["Host", (host) => [h(`span.shard.${colour(host)}`), ` ${host.name}`]],
    ["Address", (host) => h("code", {}, host.address)],
    ["#Silent for", (host) => span(Number(host.silentMs))],
    ["*Shards", (host) => host.pipelines.map(share)],
    ["", (host) => hosts.length > 1 && evict(host)],
  ], "No host is running.");
  const cells = (/** @type {Api.Pipeline} */ { name }) => Array.from({ length: SHARDS }, (_, shard) => {
    const owner = hosts.find((host) => host.pipelines.some((own) => own.name === name && own.shardNumbers.includes(shard)));
    return h(`span.shard.${colour(owner)}`, { title: `Shard ${shard}: ${owner?.name ?? "no host has it"}` });
  });
  const isRun = (/** @type {Api.Pipeline} */ { name }) => hosts.some((host) => host.pipelines.some((own) => own.name === name));
  const shards = table(visit.pipelines, (own) => own.name, [
    ["Pipeline", (own) => own.name],
    ["*Owner of each shard", (own) => (isRun(own) ? h("div.shards", {}, cells(own)) : h("span.faint", {}, "No host runs it."))],
  ], "");
  const reload = button(visit, "Reload", {
    role: "deploy",
    question: "Have every host read its configuration again?",
    detail: "A host takes all of it in, or nothing.",
    run: () => admin("Reload", {}).then((own) => (own.isRewired || own.stages.length > 0 ? "The changes are live." : "Reloaded.")),
  });
  return { title: "Hosts", actions: reload, body: [card("Running", listed), card("Shards", shards)] };
}

/** @type {(visit: Visit) => Promise<Page>} */
export async function audit({ query }) {
  const { entries } = await admin("ListAudit", { actor: query.actor, action: query.action, beforeOffset: query.before, limit: AUDIT_PAGE });
  const listed = table(entries, (own) => own.offset, [
    ["When", (own) => ago(own.atMs)],
    ["Who", (own) => own.actor],
    ["What", (own) => badge(own.action, own.error ? "bad" : "plain")],
    ["*Detail", (own) => [own.error && oneLine(own.error), h("code.faint", {}, oneLine(own.detail))]],
  ], "There are no such entries.");
  const more = pager(["audit"], query, entries[AUDIT_PAGE - 1]?.offset);
  return { title: "Audit log", body: card("Newest first", [listed, more], filters(["audit"], query, [["actor", "Who"], ["action", "What"]])) };
}
