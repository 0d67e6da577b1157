// Who did what, newest first.

/** @import { Receipt } from "./api.js" */
/** @import { Route } from "./route.js" */
import { badge, button, empty, h, searchBox } from "./dom.js";
import { ago, count, counted, moment, plain } from "./format.js";
import { amend } from "./route.js";

/** @param {Receipt} receipt */
function row({ at, action, user, verified, from, queue, count: messages, filter, ids, ids_omitted: omitted, outcome, error }) {
  const seconds = Date.parse(at) / 1000;
  const isCounted = outcome !== "unfinished" && !["pause", "resume"].includes(action);
  const more = omitted > 0 && `, and ${count(omitted)} more. See damper audit --json.`;
  return h(
    "li",
    {},
    h("span", {}, moment(seconds, true), h("small", {}, ago(seconds))),
    h(
      "div",
      {},
      h("span.title", {}, plain(`${action} ${queue}`)),
      isCounted && badge("quiet", counted(messages)),
      outcome !== "done" && badge("warn", outcome === "stopped" ? "stopped early" : "running, or killed"),
      filter && h("small", {}, plain(filter)),
      error && h("small.warn", {}, plain(error)),
      ids.length > 0 && h("details", {}, h("summary", {}, "Ids"), h("code", {}, plain(ids.join(", ")), more)),
    ),
    h("span", {}, plain(user), !verified && badge("warn", "unverified"), h("small", {}, plain(from))),
  );
}

/**
 * @param {{ count: number, receipts: Receipt[] }} answer
 * @param {Route} route
 * @param {() => void} reload
 */
export function receiptsPage({ count: all, receipts }, { search }, reload) {
  const words = (/** @type {Receipt} */ it) => [it.action, it.queue, it.user, it.filter, ...it.ids].join("\n").toLowerCase();
  const found = receipts.filter((receipt) => words(receipt).includes(search.toLowerCase()));
  const nothing = all
    ? empty("No receipt matches", "The search covers the action, queue, user, filter and the ids that are shown.")
    : empty("No receipts yet", "Each replay, edit, purge, import, retry, pause, resume and release leaves one in the broker.");
  return [
    h("div.heading", {}, h("h1", { tabindex: -1 }, "Receipts"), h("div.actions", {}, button("Read again", reload))),
    h("div.toolbar", {}, searchBox("Search receipts", search, (text) => amend({ search: text }))),
    h("div.card", {}, found.length ? h("ul.receipts", {}, found.map(row)) : nothing),
    all > receipts.length && h("p.quiet", {}, `These are the last ${count(receipts.length)} of ${count(all)}. damper audit prints them all.`),
  ];
}
