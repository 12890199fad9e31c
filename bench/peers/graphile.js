// Runs `chain` or `drain` on Graphile Worker, and prints the seconds that it took.

import process from "node:process";
import { setTimeout as sleep } from "node:timers/promises";

import { Logger, run, runMigrations } from "graphile-worker";
import pg from "pg";

/** @typedef {{ number: number, data?: string, hop?: number }} Hop */

const [connectionString, work, style, count] = process.argv.slice(2);
const STAGES = ["first", "second", "third", "fourth", "fifth"];
const [SCOPES, AT_ONCE] = [64, 256];

const batched = { localQueue: { size: 500 }, completeJobBatchDelay: 0, failJobBatchDelay: 0 };
/** @type {Record<string, GraphileConfig.WorkerOptions>} */
const STYLES = {
  default: { concurrentJobs: 24 },
  batched: { concurrentJobs: 24, ...batched },
  grouped: { concurrentJobs: 500, ...batched, localQueue: { size: 1000 } },
};

// The state and the next jobs of some hops, in one statement.
const COMMIT = `
  WITH written AS (
    INSERT INTO state SELECT *, '1790000000000' FROM UNNEST($1::text[], $2::text[])
    ON CONFLICT (scope, key) DO UPDATE SET value = excluded.value)
  SELECT COUNT(*) FROM graphile_worker.add_jobs(ARRAY(
    SELECT ('job', value, NULL, NULL, NULL, NULL, NULL, NULL)::graphile_worker.job_spec FROM json_array_elements($3)))`;

const pgPool = new pg.Pool({ connectionString, max: 25 });
const logger = new Logger(() => () => {});
pgPool.on("error", fail).on("connect", (client) => client.on("error", fail));

/** @param {unknown} error */
function fail(error) {
  throw error;
}

/** @type {(done: Hop[], next: Hop[]) => Promise<unknown>} */
function commit(done, next) {
  const scopes = done.map(({ number }) => `scope-${number % SCOPES}`);
  const keys = done.map(({ number, hop = 0 }) => `${STAGES[hop]}/${String(number).padStart(8, "0")}`);
  return pgPool.query({ name: "commit", text: COMMIT, values: [scopes, keys, JSON.stringify(next)] });
}

/** @param {Hop[]} hops */
function handle(hops) {
  return commit(hops, hops.map((own) => ({ ...own, hop: (own.hop ?? 0) + 1 })).filter(({ hop }) => hop < STAGES.length));
}

/** @type {{ hops: Hop[], committed: Promise<unknown> } | undefined} */
let open;
/** @type {Promise<unknown>} */
let last = Promise.resolve();

/** Joins the group that commits once the one before it has. @param {Hop} hop */
function handleInGroup(hop) {
  if (!open) {
    /** @type {Hop[]} */
    const hops = [];
    last = last.then(() => sleep(0)).then(() => ((open = undefined), handle(hops)));
    open = { hops, committed: last };
  }
  open.hops.push(hop);
  return open.committed;
}

async function publish() {
  const data = work === "chain" ? "x".repeat(74) : undefined;
  const hops = Array.from({ length: Number(count) }, (_, number) => ({ number, data }));
  hops.sort((a, b) => (a.number % SCOPES) - (b.number % SCOPES));
  for (let first = 0; first < hops.length; first += AT_ONCE) {
    await commit([], hops.slice(first, first + AT_ONCE));
}
}

/** @param {unknown} payload */
async function job(payload) {
  const hop = /** @type {Hop} */ (payload);
  if (work === "chain") await (style === "grouped" ? handleInGroup(hop) : handle([hop]));
}

await runMigrations({ pgPool, logger });
// Without statistics, its query for jobs can get a bad plan.
if (work === "drain") await publish().then(() => pgPool.query("VACUUM ANALYZE"));
await run({ pgPool, logger, noHandleSignals: true, taskList: { job }, preset: { worker: STYLES[style] } });
const started = process.uptime();
if (work === "chain") await publish();
while ((await pgPool.query("SELECT 1 FROM graphile_worker._private_jobs LIMIT 1")).rowCount) await sleep(25);
process.stdout.write(`${process.uptime() - started}\n`, () => process.exit());
