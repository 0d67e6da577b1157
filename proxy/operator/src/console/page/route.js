// The address says all that a page shows, so that it can be shared.

/** @import { Place } from "./api.js" */
/**
 * @typedef {{ view: "overview" | "receipts" | "queue" | "message", place: Place, search: string, cause: string,
 *   page: number, message: string }} Route
 */

/** @returns {Route} */
export function current() {
  const [path, query] = location.hash.slice(1).split("?");
  const parameters = new URLSearchParams(query);
  const get = (/** @type {string} */ name) => parameters.get(name) ?? "";
  const [place, message] = [{ queue: get("name"), dead_letters: path === "/dead-letters" }, get("message")];
  const view = path === "/receipts" ? "receipts" : !place.queue ? "overview" : message ? "message" : "queue";
  return { view, place, search: get("search"), cause: get("cause"), page: Math.max(1, parseInt(get("page")) || 1), message };
}

/** @param {Partial<Route>} route */
export function link({ view, place, search, cause, page, message }) {
  const path = view === "receipts" ? "receipts" : !place?.queue ? "" : place.dead_letters ? "dead-letters" : "queue";
  const parameters = { name: place?.queue, cause, search, page: page && page > 1 ? String(page) : "", message };
  const given = Object.entries(parameters).flatMap(([name, value]) => (value ? [[name, value]] : []));
  return `#/${path}${given.length ? "?" : ""}${new URLSearchParams(given)}`;
}

/**
 * With no new entry in the browser's history, as while typing.
 * @param {Partial<Route>} changes
 */
export const amend = (changes) => location.replace(link({ ...current(), ...changes }));
