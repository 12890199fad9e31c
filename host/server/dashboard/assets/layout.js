// Places the nodes of a graph in layers, so that messages flow from each layer to the next.
//
// A stage lists first the topic that its work usually goes on to. So the way to a node that strays least from
// those first choices is the usual one, and the node goes at the end of that.

/** @typedef {{ cost: number, depth: number, from?: string }} Way */

/**
 * @param {string[]} entries Nodes where messages come in, besides those that nothing feeds.
 * @param {Map<string, string[]>} feeds Every node, with those that it feeds.
 * @returns {string[][]}
 */
export function layers(entries, feeds) {
  const fed = new Set([...feeds].flatMap(([from, all]) => all.filter((to) => to !== from)));
  const roots = [...feeds.keys()].filter((node) => entries.includes(node) || !fed.has(node));
  const deepest = (/** @type {Map<string, Way>} */ ways) => Math.max(...[...ways.values()].map((own) => own.depth));
  const lengths = new Map(roots.map((root) => [root, deepest(waysFrom(root, feeds, new Map()))]));
  roots.sort((a, b) => (lengths.get(b) ?? 0) - (lengths.get(a) ?? 0));

  /** @type {Map<string, Way>} */
  const placed = new Map();
  for (const root of [...roots, ...feeds.keys()]) {
    if (placed.has(root)) continue;
    const ways = waysFrom(root, feeds, placed);
    // One that only leads into the rest goes just before where it does.
    const joins = ways.size === 1 ? placed.get(feeds.get(root)?.[0] ?? "")?.depth : undefined;
    ways.forEach((way, node) => placed.set(node, { ...way, depth: way.depth + Math.max(0, (joins ?? 0) - 1) }));
  }

  // Each goes in the row order of what it comes from, and the longest way on keeps to the top.
  /** @type {(node: string) => number} */
  const reach = (node) => 1 + Math.max(0, ...[...placed].filter(([, way]) => way.from === node).map(([next]) => reach(next)));
  /** @type {string[][]} */
  const all = [];
  for (const [, group] of [...Map.groupBy(placed, ([, way]) => way.depth)].sort(([a], [b]) => a - b)) {
    const row = (/** @type {Way} */ { from }) => (from ? (all.at(-1)?.indexOf(from) ?? 0) : feeds.size);
    all.push(group.sort(([a, one], [b, other]) => row(one) - row(other) || reach(b) - reach(a)).map(([node]) => node));
  }
  return all;
}

/** @type {(root: string, feeds: Map<string, string[]>, taken: Map<string, Way>) => Map<string, Way>} */
function waysFrom(root, feeds, taken) {
  /** @type {[Map<string, Way>, [string, Way][]]} */
  const [ways, open] = [new Map(), [[root, { cost: 0, depth: 0 }]]];
  for (let next = open.shift(); next; next = open.sort(([, a], [, b]) => a.cost - b.cost).shift()) {
    const [from, way] = next;
    if (ways.has(from) || taken.has(from)) continue;
    ways.set(from, way);
    feeds.get(from)?.forEach((to, choice) => open.push([to, { cost: way.cost + choice, depth: way.depth + 1, from }]));
  }
  return ways;
}
