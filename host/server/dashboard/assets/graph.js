// Draws a pipeline from its wiring. The layers wind down the page, left to right and back.

/** @import { Visit } from "./parts.js" */
import { svg } from "./dom.js";
import { layers } from "./layout.js";
import { conditions } from "./parts.js";
import { clipped, link, number, since, version } from "./words.js";

const [WIDTH, HEIGHT, GAP_X, GAP_Y, GAP_BAND, MARGIN] = [178, 78, 44, 12, 42, 26];
const COLUMNS = 5;

/** @typedef {{ x: number, y: number, layer: number }} Place */
/** @typedef {{ to: string, topic: string, via?: string }} Edge */

/** @type {(visit: Visit, pipeline: Api.Pipeline, pace: (stages: Api.Stage[]) => string) => Element} */
export function graph(visit, pipeline, pace) {
  const edges = edgesOf(pipeline, visit.pipelines);
  const roots = pipeline.stages.filter((own) => own.service).map((own) => own.name);
  const places = place(layers(roots, new Map([...edges].map(([from, all]) => [from, [...new Set(all.map((own) => own.to))]]))));
  const nodes = [...places].map(([name, from]) => {
    const lines = Object.values(Object.groupBy(edges.get(name) ?? [], (edge) => edge.to)).map((same = []) => {
      const to = places.get(same[0].to);
      return to && to !== from && line(from, to, same);
    });
    const stage = visit.stages.find((own) => own.pipeline === pipeline.name && own.name === name);
    return svg("g.node", { key: name }, lines, stage ? stageBox(stage, from, pace([stage])) : bridgeBox(name, from));
  });
  const [width, height] = /** @type {const} */ (["x", "y"]).map((axis) => Math.max(0, ...[...places.values()].map((own) => own[axis])));
  const size = { width: width + WIDTH + MARGIN + GAP_X / 2, height: height + HEIGHT + MARGIN };
  const arrow = svg("marker", { id: "arrow", viewBox: "0 0 8 8", refX: 7, refY: 4, markerWidth: 6, markerHeight: 6, orient: "auto" }, svg("path", { d: "M0 0 8 4 0 8z" }));
  return svg("svg.graph", { ...size, viewBox: `0 0 ${size.width} ${size.height}`, role: "group", "aria-label": `The stages of ${pipeline.name}` }, svg("defs", {}, arrow), nodes);
}

/**
 * A message that another pipeline answers straight back is an edge too.
 * @type {(pipeline: Api.Pipeline, all: Api.Pipeline[]) => Map<string, Edge[]>}
 */
function edgesOf(pipeline, all) {
  /** @type {Map<string, Edge[]>} */
  const edges = new Map(pipeline.stages.map((own) => [own.name, []]));
  const from = (/** @type {string} */ node) => edges.get(node) ?? edges.set(node, []).get(node) ?? [];
  for (const { name, feeds, fedBy } of pipeline.stages) {
    fedBy.forEach(({ bridge, topic }) => from(`bridge ${bridge}`).push({ to: name, topic }));
    for (const { pipeline: via, stage, bridge, topic } of feeds) {
      if (via === pipeline.name) {
        from(name).push({ to: stage || `bridge ${bridge}`, topic });
        from(stage || `bridge ${bridge}`);
        continue;
      }
      const beyond = all.find((own) => own.name === via)?.stages.find((own) => own.name === stage)?.feeds ?? [];
      beyond.filter((own) => own.pipeline === pipeline.name).forEach((back) => from(name).push({ to: back.stage, topic, via }));
    }
  }
  return edges;
}

/** @type {(layers: string[][]) => Map<string, Place>} */
function place(layers) {
  const places = new Map();
  for (let [first, top] = [0, MARGIN]; first < layers.length; first += COLUMNS) {
    const band = layers.slice(first, first + COLUMNS);
    band.forEach((nodes, step) => {
      const x = MARGIN + (runsLeft(first) ? COLUMNS - 1 - step : step) * (WIDTH + GAP_X);
      nodes.forEach((node, row) => places.set(node, { x, y: top + row * (HEIGHT + GAP_Y), layer: first + step }));
    });
    top += Math.max(...band.map((nodes) => nodes.length)) * (HEIGHT + GAP_Y) - GAP_Y + GAP_BAND;
  }
  return places;
}

/** @param {number} layer */
function runsLeft(layer) {
  return Math.floor(layer / COLUMNS) % 2 === 1;
}

/** @type {(from: Place, to: Place, edges: Edge[]) => Element} */
function line(from, to, edges) {
  const [y1, y2] = [from.y + HEIGHT / 2, to.y + HEIGHT / 2];
  // Within a column it goes round the outside.
  const leaves = to.x === from.x ? (runsLeft(from.layer) ? -1 : 1) : Math.sign(to.x - from.x);
  const enters = to.x === from.x ? leaves : -leaves;
  const [x1, x2] = [from.x + (leaves > 0 ? WIDTH : 0), to.x + (enters > 0 ? WIDTH : 0)];
  const bend = to.x === from.x ? GAP_X * 0.7 : Math.max(GAP_X / 2, Math.abs(x2 - x1) / 3);
  const d = `M${x1} ${y1}C${x1 + leaves * bend} ${y1} ${x2 + enters * bend} ${y2} ${x2} ${y2}`;
  const kind = `${to.layer === from.layer + 1 ? "next" : "far"}${edges.every((own) => own.via) ? ".via" : ""}`;
  const topics = edges.map(({ topic, via }) => (via ? `${topic}, through ${via}` : topic));
  return svg(`path.edge.${kind}`, { d, "marker-end": "url(#arrow)" }, svg("title", {}, topics.join("\n")));
}

/** @type {(stage: Api.Stage, place: Place, rate: string) => Element} */
function stageBox(stage, { x, y }, rate) {
  const [words, tone] = conditions(stage)[0] ?? ["", "plain"];
  const lag = Number(stage.oldestAtMs) > 0 ? since(stage.oldestAtMs) : "0";
  /** @type {(count: string, word: string, tone: string) => Element} */
  const part = (count, word, tone) => svg(`tspan.${Number(count) > 0 ? tone : ""}`, {}, `${short(count)} ${word}`);
  const counts = [part(stage.pending, "pending", "strong"), " · ", part(stage.held, "held", "strong"), " · ", part(stage.deadLetters, "dead", "bad")];
  return svg(
    `a.box.${tone}`,
    { href: link(["stage", stage.pipeline, stage.name]), transform: `translate(${x} ${y})` },
    svg("title", {}, [stage.name, words, stage.waitingFor].filter(Boolean).join("\n")),
    svg("rect", { width: WIDTH, height: HEIGHT, rx: 8 }),
    svg("text.name", { x: 11, y: 20 }, clipped(stage.name, 22)),
    svg("text", { x: 11, y: 36 }, words && !words.includes("dead") ? svg(`tspan.${tone}`, {}, words) : clipped(version(stage.serving), 26)),
    svg("text", { x: 11, y: 52 }, svg(/^[0…]\//.test(rate) ? "tspan" : "tspan.strong", {}, rate), ` · lag ${lag}`),
    svg("text", { x: 11, y: 68 }, counts),
  );
}

/** @type {(name: string, place: Place) => Element} */
function bridgeBox(name, { x, y }) {
  const text = svg("text.name", { x: WIDTH / 2, y: HEIGHT / 2 + 4, "text-anchor": "middle" }, clipped(name, 22));
  return svg("g.box.bridge", { transform: `translate(${x} ${y})` }, svg("rect", { y: 18, width: WIDTH, height: HEIGHT - 36, rx: 21 }), text);
}

/** @param {string} count */
function short(count) {
  return Number(count) < 1000 ? number(count) : Number(count).toLocaleString("en", { notation: "compact" });
}
