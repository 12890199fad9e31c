// Numbers, times and names, as people read them. The API gives 64-bit numbers as text.

/** @type {[number, string][]} */
const UNITS = [[86_400_000, "d"], [3_600_000, "h"], [60_000, "min"], [1000, "s"]];

/** @param {string | number} count */
export function number(count) {
  return Number(count).toLocaleString("en");
}

/** @type {(count: string | number, noun: string) => string} */
export function counted(count, noun) {
  return `${number(count)} ${noun}${Number(count) === 1 ? "" : "s"}`;
}

/** @param {number} ms */
export function span(ms) {
  const place = UNITS.findIndex(([size]) => ms >= size);
  if (place < 0) return `${Math.max(0, Math.round(ms))} ms`;
  if (ms < 10_000) return `${Math.floor(ms / 100) / 10} s`;
  const parts = UNITS.slice(place, place + 2).map(([size, unit], index) => {
    const amount = Math.floor((index === 0 ? ms : ms % UNITS[place][0]) / size);
    return amount > 0 ? `${amount} ${unit}` : "";
  });
  return parts.join(" ").trim();
}

/** @param {string | number} atMs */
export function since(atMs) {
  return seconds(Date.now() - Number(atMs));
}

/** @param {string | number} atMs */
export function until(atMs) {
  return seconds(Number(atMs) - Date.now());
}

/** @param {number} ms */
function seconds(ms) {
  return span(1000 * Math.max(1, Math.floor(ms / 1000)));
}

/** @param {string | number} atMs */
export function moment(atMs) {
  return new Date(Number(atMs)).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" });
}

/** A branch or a pull request, if the URI names one. @param {string} uri */
export function change(uri) {
  const pull = /^github:.*\/([^/]+)\/pull\/(\d+)\//.exec(uri) ?? /\/([^/]+)\/refs%2Fpull%2F(\d+)%2F/.exec(uri);
  const branch = /\/refs%2Fheads%2F([^/]+)\/[0-9a-f]{40}/.exec(uri);
  try {
    return pull ? `${pull[1]}#${pull[2]}` : branch ? decodeURIComponent(branch[1]) : uri;
  } catch {
    return uri;
  }
}

/** @param {{ version: string, digest: string } | undefined} own */
export function version(own) {
  return own ? `${own.version} · ${own.digest.slice(0, 7)}` : "no host runs it";
}

/** @type {(text: string, length: number) => string} */
export function clipped(text, length) {
  return text.length > length ? `${text.slice(0, length - 1)}…` : text;
}

/** @param {string} json */
export function pretty(json) {
  // Parsing would round a large number, so the text is laid out as it is.
  let depth = 0;
  const indent = (/** @type {number} */ step) => `\n${"  ".repeat(Math.min(32, Math.max(0, (depth += step))))}`;
  return json.replace(/"(?:[^"\\]+|\\.)*"?|\{\}|\[\]|[{}[\],:]/g, (token) => {
    if (token === "{" || token === "[") return token + indent(1);
    if (token === "}" || token === "]") return indent(-1) + token;
    return token === "," ? `,${indent(0)}` : token === ":" ? ": " : token;
  });
}

/** Without the codes that colour a terminal. @param {string} output */
export function plain(output) {
  // eslint-disable-next-line no-control-regex
  return output.replace(/\x1b\[[0-9;?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[\x00-\x08\x0b-\x1f\x7f]/g, "");
}

/** @param {Api.Wait} wait */
export function waiting({ failures, dueAtMs, reason }) {
  if (failures > 0) return `Failed ${counted(failures, "time")}, again in ${until(dueAtMs)}: ${reason}`;
  return reason ? `Held: ${reason}` : "Waiting for its turn";
}

/** @type {(parts: string[], query?: Record<string, string | undefined>) => string} */
export function link(parts, query = {}) {
  const given = new URLSearchParams(Object.entries(query).flatMap(([key, value]) => (value ? [[key, value]] : [])));
  return `#/${parts.map(encodeURIComponent).join("/")}${given.size > 0 ? `?${given}` : ""}`;
}
