// One queue: its failed messages by cause, on a timeline, with search and paging.

/** @import { Cause, Entry, Group, Overview, Page, Row, Summary, Task } from "./api.js" */
/** @import { Route } from "./route.js" */
import { timeline } from "./charts.js";
import { askExport, askOnQueue, askPurge, askReplay, liftButton } from "./dialogs.js";
import { badge, banner, button, empty, h, loading, searchBox, tiles } from "./dom.js";
import { ago, count, counted, moment, plain, reasonInWords, sentence, size } from "./format.js";
import { badges } from "./overview.js";
import { amend, link } from "./route.js";
import { end, readAgain } from "./tasks.js";

export const READ_ONLY = "This console is read-only";

/** @param {Cause} cause */
const title = (cause) => plain(cause.exception ?? reasonInWords(cause.reason));

/**
 * @param {Overview} overview
 * @param {Page | null} page
 * @param {Route} route
 */
export function queuePage(overview, page, route) {
  const [{ place }, row] = [route, overview.named?.row];
  const grown = page ? grownTo(page, overview.named, route) : 0;
  const options = { disabled: overview.read_only, why: overview.read_only ? READ_ONLY : undefined };
  const actions = row?.role === "work" && !place.dead_letters && [
    button("Retry now", () => askOnQueue("retry", place, row), { why: "For messages that wait. Parked ones need Replay.", ...(overview.read_only && options) }),
    button(row.paused ? "Resume" : "Pause", () => askOnQueue(row.paused ? "resume" : "pause", place, row), options),
  ];
  return [
    h("nav.crumbs", { "aria-label": "Breadcrumb" }, h("a", { href: "#/" }, "Queues")),
    h("div.heading", {}, h("h1", { tabindex: -1 }, plain(place.queue)), h("span", {}, row && badges(row)), h("div.actions", {}, actions)),
    h("div", {}, overview.named && !place.dead_letters && figures(overview.named)),
    h("div", {}, page ? lookStatus(page, grown, route, overview.read_only) : unread(route)),
    h("div", {}, page && (page.all ? failures(page, route, overview.read_only) : noFailures(page, grown, row))),
  ];
}

/** @param {Entry} entry */
function figures({ row }) {
  const toDeadLetters = (/** @type {string} */ queue, label = plain(queue)) =>
    h("a", { href: link({ place: { queue, dead_letters: true } }) }, label);
  return [
    tiles([
      ["Parked", count(row.parked), row.parked > 0 && "bad"],
      ["Waiting to retry", count(row.waiting), row.waiting > 0 && "warn"],
      ["Ready", count(row.ready + row.dead_lettered), row.no_consumer && "bad"],
      ["Consumers", row.consumers === null ? "–" : count(row.consumers), row.no_consumer && "bad"],
    ]),
    ...row.dead_letter_queues.map((queue) => banner(row.in_dead_letter_queues ? "warn" : "note", "Its failures can also end in ", toDeadLetters(queue), row.dead_letter_queues.length === 1 && `, which holds ${counted(row.in_dead_letter_queues)}`, ".")),
    (row.no_consumer || row.dead_lettered > 0) &&
      banner(
        "warn",
        "Nothing consumes this queue. Start its app or, if it holds other queues' failures, ",
        toDeadLetters(row.queue, "read it as dead letters"),
        ".",
      ),
  ];
}

/** @param {Route} route */
export const unread = ({ place }) =>
  h("div.card", {}, empty("This queue has not been read", button("Read it", () => readAgain(place), { kind: "primary" })));

/** @param {Task} look */
export function readingBar({ number, progress: { read, total, is_cancelled: isCancelled } }) {
  const words = isCancelled ? "Putting the messages back in order…" : total ? `Reading ${count(read)} of ${count(total)}…` : "Reading…";
  return h(
    "div.reading",
    {},
    h("progress", { max: total || null, value: total ? read : null, "aria-label": "Messages read" }),
    h("span", {}, words),
    button("Stop", () => end(number), { disabled: isCancelled }),
  );
}

/**
 * What the queue holds now, if that is more than was read.
 * @param {Page} page
 * @param {Entry | null} entry
 * @param {Route} route
 */
function grownTo({ look: { report }, all, omitted, is_changing: isChanging }, entry, { place }) {
  if (!entry || !report || report.error || isChanging) return 0;
  const now = entry.row.parked + (place.dead_letters ? entry.row.dead_lettered + entry.row.ready : 0);
  return now > all + omitted + report.others ? now : 0;
}

/**
 * @param {Page} page
 * @param {number} grown
 * @param {Route} route
 * @param {boolean} isReadOnly
 */
function lookStatus({ look, read_at: readAt, holder, omitted }, grown, { place }, isReadOnly) {
  const whole = h("a", { href: link({ place: { queue: holder, dead_letters: true } }) }, plain(holder));
  const read = h(
    "div.reading",
    {},
    h("span.quiet", {}, `Read from ${plain(holder)} ${ago(readAt)}.`, grown > 0 && h("strong.warn", {}, ` It now holds ${count(grown)}.`)),
    button("Read again", () => readAgain(place)),
  );
  const error = look.report?.error;
  return [
    h("div.heading", {}, h("h2", {}, "Failed messages"), look.report ? read : readingBar(look)),
    error && (look.progress.is_cancelled ? banner("warn", "Reading was stopped, so this list is not complete.") : banner("bad", sentence(error), " ", liftButton(look, isReadOnly))),
    look.report && look.report.others > 0 && banner("note", whole, ` also holds ${counted(look.report.others)} that this queue did not fail.`),
    omitted > 0 && banner("warn", `${counted(omitted, "more message")} did not fit in this list. Deal with these, and read again.`),
    ...look.progress.notes.map((note) => banner(note.startsWith("warning") ? "warn" : "note", sentence(note))),
  ];
}

/**
 * @param {Page} page
 * @param {number} grown
 * @param {Row | undefined} row
 */
function noFailures({ look }, grown, row) {
  if (!look.report) return h("div.card", {}, loading("Waiting for the first messages"));
  if (look.report.error) return null;
  if (grown) return h("div.card", {}, empty("Messages have arrived", "Press Read again to see them."));
  const why = row?.paused ? "Retries are paused." : "If that grows, the consumer's dependency is probably down.";
  return h("div.card", {}, empty("No failed messages", row?.waiting ? `Waiting for a retry: ${count(row.waiting)}. ${why}` : "Nothing is parked here."));
}

/**
 * @param {Page} page
 * @param {Route} route
 * @param {boolean} isReadOnly
 */
function failures(page, route, isReadOnly) {
  const { place, cause, search } = route;
  const groups = page.causes.filter((group) => !cause || group.cause.name === cause);
  const named = cause && groups[0] ? ` of the cause “${[title(groups[0].cause), groups[0].cause.diagnosis].filter(Boolean).join(", ")}”` : "";
  const target = {
    place,
    selection: { cause, search },
    look: page.look.number,
    count: page.selected,
    words: `${counted(page.selected)}${named}${search ? ` with “${plain(search)}”` : ""}`,
    unexplained: groups.reduce((sum, group) => sum + (group.cause.reason ? 0 : group.count), 0),
    queues: [...new Set(groups.flatMap((group) => group.cause.queue ?? []))],
  };
  const isUnready = !page.look.report || page.unsearched > 0 || !page.selected;
  const why = page.look.report ? undefined : "Wait for the reading, or stop it";
  const changing = { disabled: isUnready || isReadOnly, why: isReadOnly ? READ_ONLY : why };
  const nothing = page.unsearched ? loading("Searching") : empty("No message matches", h("a", { href: link({ place }) }, "Show all"));
  return [
    h("div.toolbar", {}, searchBox("Search bodies, ids and headers", search, (text) => amend({ search: text, page: 1 }))),
    h("div", {}, page.causes.length > 0 && causes(page, route)),
    h(
      "div.heading",
      {},
      h("h3", { "aria-live": page.look.report ? "polite" : null }, target.words, page.unsearched > 0 && ` so far, ${count(page.unsearched)} to search`),
      h(
        "div.actions",
        {},
        button("Replay", () => askReplay(target), { ...changing, kind: "primary" }),
        button("Export", () => askExport(target), { disabled: isUnready, why }),
        button("Purge", () => askPurge(target), { ...changing, kind: "danger" }),
      ),
    ),
    h("div.card", {}, page.messages.length ? h("ul.messages", {}, page.messages.map((it) => messageRow(it, route))) : nothing),
    pager(page, route),
  ];
}

/**
 * @param {Page} page
 * @param {Route} route
 */
function causes({ causes, from, bucket_seconds: step }, route) {
  const row = (/** @type {Group} */ { cause, count: inGroup, span, buckets }) => {
    const isChosen = cause.name === route.cause;
    const details = [
      cause.reason,
      cause.queue !== route.place.queue && cause.queue && `queue ${cause.queue}`,
      cause.routing_key && `key ${cause.routing_key}`,
      span && `began ${moment(span[0])}, last ${ago(span[1])}`,
    ];
    const href = link({ ...route, cause: isChosen ? "" : cause.name, page: 1 });
    return h(
      "li",
      { "data-key": cause.name },
      h(
        "a",
        { href, "aria-current": isChosen && "true" },
        h("strong.number", {}, count(inGroup)),
        h(
          "span",
          {},
          h("span.title", {}, title(cause)),
          cause.diagnosis && badge(cause.diagnosis === "poison" ? "bad" : "warn", cause.diagnosis),
          h("small", {}, plain(details.filter(Boolean).join(" · "))),
        ),
        span ? timeline(buckets, (at) => `${counted(buckets[at])} from ${moment(from + at * step)}`) : h("small", {}, "no times recorded"),
      ),
    );
  };
  const axis = from > 0 && [h("span", {}, moment(from)), h("span", {}, moment(from + step * causes[0].buckets.length))];
  const legend = h("div.legend", {}, h("span.number", {}, "Count"), h("span", {}, "Cause. Choose one to act on it alone."), h("span.axis", {}, axis));
  return h("div.card", {}, legend, h("ul.causes", {}, causes.map(row)));
}

/**
 * @param {Summary} message
 * @param {Route} route
 */
const messageRow = ({ identity, id, failed_at: at, routing_key: key, source, bytes, preview }, route) =>
  h(
    "li",
    { "data-key": identity },
    h(
      "a",
      { href: link({ ...route, message: identity }) },
      h("span", {}, h(id ? "span.title" : "span.quiet", {}, plain(id ?? "no id")), h("small", {}, plain(source ? `from ${source}` : key))),
      h("code", {}, preview === null ? "(binary)" : plain(preview)),
      h("span.number", {}, at && moment(at), h("small", {}, size(bytes))),
    ),
  );

/**
 * @param {Page} page
 * @param {Route} route
 */
function pager({ page, pages }, route) {
  const to = (/** @type {string} */ label, /** @type {number} */ number) =>
    h("a", number === page || number < 1 || number > pages ? { "aria-disabled": "true" } : { href: link({ ...route, page: number }) }, label);
  const links = [to("First", 1), to("Previous", page - 1), h("span", {}, `Page ${count(page)} of ${count(pages)}`), to("Next", page + 1), to("Last", pages)];
  return h("nav.pager", { "aria-label": "Pages" }, pages > 1 && links);
}
