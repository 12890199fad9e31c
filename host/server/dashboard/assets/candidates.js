// A queue's two figures: the tree of its candidates, and how long its last requests took.

import { svg } from "./dom.js";
import { clipped, link, since, span } from "./words.js";

const [WIDTH, HEIGHT, GAP_X, GAP_Y, MARGIN, ROOT] = [142, 58, 22, 10, 18, 64];

/** @typedef {{ sqids: string[], trial?: Api.Trial, children: Map<string, Branch> }} Branch */

/** @type {(queue: string, candidates: Api.Trial[], names: Map<string, string>) => Element} */
export function candidateTree(queue, candidates, names) {
  const shapes = /** @type {Element[]} */ ([]);
  let [rows, columns] = [0, 0];
  /** @type {(branch: Branch, column: number, row: number, key: string) => void} */
  const draw = (branch, column, row, key) => {
    const edge = MARGIN + ROOT + column * (WIDTH + GAP_X);
    const middle = (/** @type {number} */ row) => MARGIN + row * (HEIGHT + GAP_Y) + HEIGHT / 2;
    [...branch.children.values()].forEach((child, place) => {
      const [own, path] = [place === 0 ? row : ++rows, `${key} ${child.sqids}`];
      const bend = edge + GAP_X / 2;
      const d = `M${edge} ${middle(row)}H${bend}V${middle(own)}H${edge + GAP_X}`;
      const transform = `translate(${edge + GAP_X} ${middle(own) - HEIGHT / 2})`;
      shapes.push(svg("g", { key: path }, svg("path.edge", { d }), box(queue, child, names, transform)));
      columns = Math.max(columns, column + 1);
      draw(child, column + 1, own, path);
    });
  };
  draw(grow(candidates), 0, 0, "");
  const [width, height] = [2 * MARGIN + ROOT + columns * (WIDTH + GAP_X), 2 * MARGIN + (rows + 1) * (HEIGHT + GAP_Y) - GAP_Y];
  const root = svg(
    "g.box.bridge",
    { transform: `translate(${MARGIN} ${MARGIN + HEIGHT / 2 - 14})` },
    svg("rect", { width: ROOT, height: 28, rx: 14 }),
    svg("text.name", { x: ROOT / 2, y: 18, "text-anchor": "middle" }, "branch"),
  );
  return svg("svg.tree", { width, height, role: "group", "aria-label": "The candidates" }, root, shapes);
}

/** Requests that are only ever built together share a box. @param {Api.Trial[]} candidates */
function grow(candidates) {
  /** @type {Branch} */
  const root = { sqids: [], children: new Map() };
  for (const trial of candidates.toSorted((a, b) => b.sqids.length - a.sqids.length)) {
    let branch = root;
    for (const sqid of trial.sqids.length > 0 ? trial.sqids : [""]) {
      const child = branch.children.get(sqid) ?? { sqids: sqid ? [sqid] : [], children: new Map() };
      branch.children.set(sqid, child);
      branch = child;
    }
    if (branch.trial?.state !== "running") branch.trial = trial;
  }
  const join = (/** @type {Branch} */ branch) => {
    while (branch !== root && !branch.trial && branch.children.size === 1) {
      const [only] = branch.children.values();
      Object.assign(branch, only, { sqids: [...branch.sqids, ...only.sqids] });
    }
    branch.children.forEach(join);
  };
  join(root);
  return root;
}

/** @type {(queue: string, branch: Branch, names: Map<string, string>, transform: string) => Element} */
function box(queue, { sqids, trial }, names, transform) {
  const last = sqids.at(-1);
  const tone = trial ? ({ running: "busy", passed: "good" }[trial.state] ?? "bad") : "plain";
  const running = trial && Number(trial.startedAtMs) > 0 ? `building, ${since(trial.startedAtMs)}` : "being composed";
  const state = !trial ? "not built alone" : trial.state === "running" ? running : trial.state;
  const title = sqids.length > 1 ? `${sqids.length} requests` : (last ?? "On its own");
  const name = sqids.length > 1 ? `${sqids[0]} to ${last}` : last ? (names.get(last) ?? "") : "to see whose fault it is";
  return svg(
    `a.box.${tone}`,
    { href: last && link(["request", queue, last], { build: trial?.buildId }), transform },
    svg("title", {}, sqids.join(" + ")),
    svg("rect", { width: WIDTH, height: HEIGHT, rx: 8 }),
    svg("text.name", { x: 10, y: 19 }, clipped(title, 17)),
    svg("text", { x: 10, y: 34 }, clipped(name, 22)),
    svg("text", { x: 10, y: 49 }, svg(`tspan.${tone}`, {}, state)),
  );
}

/** @type {(ended: Api.RequestBrief[], waited: (request: Api.RequestBrief) => number) => Element} */
export function waitChart(ended, waited) {
  const [longest, slots, height] = [Math.max(1, ...ended.map(waited)), Math.max(50, ended.length), 56];
  const bars = ended.map((own, place) => {
    const size = Math.max(2, (height * waited(own)) / longest);
    const tone = { landed: "good", error: "bad" }[own.status] ?? "plain";
    const shape = { x: `${(100 * place) / slots}%`, width: `${76 / slots}%`, y: 20 + height - size, height: size, rx: 1.5 };
    return svg(`rect.${tone}`, { key: own.sqid, ...shape }, svg("title", {}, `${own.sqid}: ${own.status} after ${span(waited(own))}`));
  });
  const caption = `Time from request to ending, oldest first. The longest is ${span(longest)}.`;
  return svg("svg.chart", { height: height + 20, role: "img", "aria-label": caption }, svg("text", { y: 11 }, caption), bars);
}
