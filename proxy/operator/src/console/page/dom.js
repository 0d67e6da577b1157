// Builds elements, and brings the page up to date without disturbing focus or a selection. A string is always text.

/** @typedef {Node | string | number | false | null | undefined} Part */
/** @typedef {Part | Part[]} Content */
/** @typedef {Record<string, string | number | boolean | null | undefined | ((event: Event) => unknown)>} Attributes */

const SVG_TAGS = ["svg", "path", "rect", "title"];
const EVENTS = /** @type {const} */ (["onclick", "oninput", "onsubmit", "onchange"]);

/**
 * @param {string} name A tag, and after dots its classes.
 * @param {Attributes} [attributes]
 * @param {Content[]} content
 * @returns {HTMLElement}
 */
export function h(name, attributes = {}, ...content) {
  const [tag, ...classes] = name.split(".");
  const namespace = SVG_TAGS.includes(tag) ? "http://www.w3.org/2000/svg" : "http://www.w3.org/1999/xhtml";
  const element = /** @type {HTMLElement} */ (document.createElementNS(namespace, tag));
  if (classes.length) element.setAttribute("class", classes.join(" "));
  for (const [key, value] of Object.entries(attributes)) {
    if (typeof value === "function") Object.assign(element, { [key]: value });
    else if (value === true) element.setAttribute(key, "");
    else if (value !== false && value !== null && value !== undefined) element.setAttribute(key, String(value));
  }
  for (const part of content.flat()) {
    if (part instanceof Node) element.append(part);
    else if (part || part === 0) element.append(String(part));
  }
  return element;
}

/**
 * Makes the children of `shown` like those of `wanted`. One whose `data-key` differs is replaced whole.
 * @param {Node} shown
 * @param {Node} wanted
 */
export function update(shown, wanted) {
  const children = [...wanted.childNodes];
  children.forEach((child, index) => {
    const old = shown.childNodes[index];
    if (!old) shown.appendChild(child);
    else if (old.nodeName !== child.nodeName || keyOf(old) !== keyOf(child)) old.replaceWith(child);
    else if (old instanceof Element) updateElement(/** @type {HTMLElement} */ (old), /** @type {HTMLElement} */ (child));
    else if (old.nodeValue !== child.nodeValue) old.nodeValue = child.nodeValue;
  });
  while (shown.childNodes.length > children.length) shown.lastChild?.remove();
}

/** @param {Node} node */
const keyOf = (node) => (node instanceof Element ? node.getAttribute("data-key") : null);

/**
 * @param {HTMLElement} shown
 * @param {HTMLElement} wanted
 */
function updateElement(shown, wanted) {
  for (const name of shown.getAttributeNames()) {
    if (!wanted.hasAttribute(name) && name !== "open") shown.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  }
  for (const event of EVENTS) Object.assign(shown, { [event]: wanted[event] });
  if (shown instanceof HTMLInputElement && shown !== document.activeElement) shown.value = shown.defaultValue;
  update(shown, wanted);
}

/**
 * @param {string} label
 * @param {() => unknown} onclick
 * @param {{ kind?: string, disabled?: boolean, why?: string }} [options]
 */
export const button = (label, onclick, { kind = "plain", disabled = false, why } = {}) =>
  h(`button.${kind}`, { type: "button", onclick, disabled, title: why }, label);

/**
 * @param {"note" | "warn" | "bad"} tone
 * @param {Content[]} content
 */
export const banner = (tone, ...content) => h(`div.banner.${tone}`, { role: tone === "bad" ? "alert" : null }, ...content);

/**
 * @param {string} title
 * @param {Content[]} content
 */
export const empty = (title, ...content) => h("div.empty", {}, h("strong", {}, title), h("p", {}, ...content));

/** @param {string} what */
export const loading = (what) => h("div.empty", { role: "status" }, h("progress", { "aria-label": what }), h("p", {}, what));

/**
 * @param {"good" | "note" | "warn" | "bad" | "quiet"} tone
 * @param {string} text
 */
export const badge = (tone, text) => h(`span.badge.${tone}`, {}, text);

/** @param {[label: string, value: string, tone?: string | false][]} figures */
export const tiles = (figures) =>
  h("dl.tiles", {}, figures.map(([label, value, tone]) => h("div", {}, h("dt", {}, label), h(`dd.${tone || "calm"}`, {}, value))));

/**
 * @param {string} label
 * @param {string} value
 * @param {(text: string) => void} onchange
 */
export const searchBox = (label, value, onchange) =>
  h("input", {
    id: "search",
    type: "search",
    value,
    placeholder: label,
    "aria-label": label,
    "aria-keyshortcuts": "/",
    maxlength: 1000,
    autocomplete: "off",
    spellcheck: "false",
    oninput: (event) => onchange(/** @type {HTMLInputElement} */ (event.target).value),
  });
