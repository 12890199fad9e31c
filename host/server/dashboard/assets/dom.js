// Builds elements, and brings a page up to date in place. Strings only ever become text.

/** @typedef {Node | string | number | false | null | undefined | Children} Child */
/** @typedef {{ [place: number]: Child, length: number }} Children */
/** @typedef {Record<string, string | number | boolean | undefined | ((event: Event) => unknown)>} Attributes */

const HANDLERS = ["onclick", "onsubmit", "onchange"];
/** They make text read in another order than it has. */
const REORDERING = /[\u202a-\u202e\u2066-\u2069]/g;

/**
 * @param {string} name A tag, perhaps with classes, as in `div.card.wide`.
 * @param {Attributes} attributes `key` tells an element from its siblings.
 * @param {Child[]} children
 */
export function h(name, attributes = {}, ...children) {
  return fill((tag) => document.createElement(tag), name, attributes, children);
}

/** @type {(name: string, attributes?: Attributes, ...children: Child[]) => Element} */
export function svg(name, attributes = {}, ...children) {
  return fill((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag), name, attributes, children);
}

/**
 * @template {Element} E
 * @param {(tag: string) => E} create
 * @param {string} name
 * @param {Attributes} attributes
 * @param {Child[]} children
 */
function fill(create, name, attributes, children) {
  const [tag, ...classes] = name.split(".").filter(Boolean);
  const element = create(tag);
  if (classes.length > 0) element.classList.add(...classes);
  for (const [key, value] of Object.entries(attributes)) {
    if (typeof value === "function") Reflect.set(element, key, value);
    else if (value !== undefined && value !== false) {
      element.setAttribute(key === "key" ? "data-key" : key, value === true ? "" : String(value));
    }
  }
  for (const child of /** @type {unknown[]} */ (children).flat(Infinity)) {
    if (child instanceof Node) element.append(child);
    else if (child || child === 0) element.append(String(child).replace(REORDERING, "\ufffd"));
  }
  return element;
}

/**
 * Gives `old` the contents of `fresh`. What stays keeps its focus, its scrolling and what was typed into it.
 * @param {Element} old
 * @param {Element} fresh
 */
export function morph(old, fresh) {
  const unused = Map.groupBy(old.childNodes, identity);
  const children = [...fresh.childNodes].map((child) => {
    const match = unused.get(identity(child))?.shift();
    if (match instanceof Element && child instanceof Element) {
      copyAttributes(match, child);
      morph(match, child);
    } else if (match && match.nodeValue !== child.nodeValue) match.nodeValue = child.nodeValue;
    return match ?? child;
  });
  [...unused.values()].flat().forEach((node) => node.remove());
  let next = old.firstChild;
  for (const child of children) {
    if (child === next) next = next.nextSibling;
    else old.insertBefore(child, next);
  }
}

/** @param {Node} node */
function identity(node) {
  return `${node.nodeName} ${node instanceof Element ? node.getAttribute("data-key") : ""}`;
}

/** @type {(old: Element, fresh: Element) => void} */
function copyAttributes(old, fresh) {
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  for (const name of HANDLERS) Reflect.set(old, name, Reflect.get(fresh, name));
}
