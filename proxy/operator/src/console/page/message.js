// One message: its history in words, its body and its headers.

/** @import { Message, Task } from "./api.js" */
/** @import { Form } from "./body.js" */
/** @import { Route } from "./route.js" */
import { bodyIn, decode } from "./body.js";
import { askEdit, askExport, askPurge, askReplay } from "./dialogs.js";
import { banner, button, empty, h, loading } from "./dom.js";
import { ago, counted, moment, plain, reasonInWords, sentence, size } from "./format.js";
import { READ_ONLY, readingBar, unread } from "./queue.js";
import { link } from "./route.js";
import { readAgain, refresh } from "./tasks.js";

/** @type {{ message: string, form: Form } | null} */
let chosen = null;

/**
 * @param {{ look: Task, message: Message | null } | null} answer
 * @param {Route} route
 * @param {boolean} isReadOnly
 */
export function messagePage(answer, route, isReadOnly) {
  const back = h("a", { href: link({ ...route, message: "" }) }, plain(route.place.queue));
  const crumbs = h("nav.crumbs", { "aria-label": "Breadcrumb" }, h("a", { href: "#/" }, "Queues"), back);
  const heading = h("h1", { tabindex: -1 }, plain(answer?.message?.id ?? "Message"));
  if (!answer?.message) return [crumbs, h("div.heading", {}, heading), answer ? missing(answer.look, route) : unread(route)];
  const { look, message } = answer;
  const body = decode(message.body.base64);
  const queue = message.parking?.queue ?? message.dead_letter?.queue;
  const words = message.id ? `the message ${plain(message.id)}` : "this message";
  const target = { place: route.place, selection: { message: route.message }, look: look.number, count: 1, words, queues: queue ? [queue] : [] };
  const changing = { disabled: isReadOnly || !look.report, why: isReadOnly ? READ_ONLY : undefined };
  const actions = [
    button("Replay", () => askReplay(target), { ...changing, kind: "primary" }),
    button("Edit", () => askEdit(target, body.isText && message.body.is_whole ? body.text : null, message.own_headers), changing),
    button("Export", () => askExport(target), { disabled: !look.report }),
    button("Purge", () => askPurge(target), { ...changing, kind: "danger" }),
  ];
  const form = chosen?.message === route.message ? chosen.form : body.forms[0];
  const tab = (/** @type {Form} */ name) => {
    const onclick = () => ((chosen = { message: route.message, form: name }), refresh());
    return h("button.tab", { type: "button", "aria-pressed": String(name === form), onclick }, name);
  };
  const about = [size(message.body.bytes), message.body.packing && `unpacked from ${message.body.packing}`];
  const exception = message.dead_letter?.exception ?? message.parking?.error;
  return [
    crumbs,
    h("div.heading", {}, heading, h("div.actions", {}, actions)),
    h("div", {}, !look.report && readingBar(look)),
    h("h2", {}, "History"),
    h("div.card.padded", {}, h("ol.history", {}, history(message).map((text) => h("li", {}, plain(text)))), exception && h("pre.exception", { tabindex: 0 }, plain(exception))),
    h("div.heading", {}, h("h2", {}, "Body"), h("span.quiet", {}, about.filter(Boolean).join(", ")), h("div.actions", { role: "group", "aria-label": "Show the body as" }, body.forms.map(tab))),
    h("div", {}, !message.body.is_whole && banner("note", "Only its start is shown. An export has all of it.")),
    h(`pre.card.padded.${form.toLowerCase()}`, { tabindex: 0, id: "body", "aria-label": "Body" }, body.bytes.length ? bodyIn(body, form) : "(empty)"),
    h("div.columns", {}, fields("Headers", message.headers), fields("Properties", message.properties)),
  ];
}

/**
 * @param {Task} look
 * @param {Route} route
 */
function missing(look, { place }) {
  if (!look.report) return h("div", {}, readingBar(look), h("div.card", {}, loading("Looking for the message")));
  const again = button("Read the queue again", () => readAgain(place));
  if (look.report.error) return banner("bad", sentence(look.report.error), " ", again);
  return h("div.card", {}, empty("This message is not here", "It was replayed, edited or purged, or came after the queue was read. ", again));
}

/** @param {Message} message */
function history({ exchange, routing_key: key, parking, dead_letter: letter, headers, duplicates }) {
  const when = (/** @type {number | null} */ at) => (at ? ` at ${moment(at, true)} (${ago(at)})` : "");
  const stamps = new Map(headers);
  const stamp = (/** @type {string} */ deed) => {
    const at = Date.parse(String(stamps.get(`x-damper-${deed}-at`))) / 1000;
    return at ? [{ at, text: `${stamps.get(`x-damper-${deed}-by`)} ${deed} it${when(at)}.` }] : [];
  };
  const events = [...stamp("replayed"), ...stamp("edited")];
  if (parking) {
    const verdict = parking.diagnosis === "poison"
      ? " Others succeeded meanwhile, so the message itself is the likely cause."
      : " Nothing like it succeeded meanwhile, so an outage is the likely cause, and a replay may be all it needs.";
    const last = `Its last consumer was ${parking.consumer || "not recorded"}, which had it for ${parking.handling_millis} ms.`;
    events.push(
      { at: parking.first_failed_at ?? 0, text: `It first failed in ${parking.queue}${when(parking.first_failed_at)}.` },
      {
        at: parking.last_failed_at ?? 0,
        text: `${reasonInWords(parking.reason)}: damper parked it after ${counted(parking.attempts, "attempt")}${when(parking.last_failed_at)}.${parking.diagnosis ? verdict : ""} ${last}`,
      },
    );
  }
  if (letter) {
    const [where, times] = [letter.queue ? `, in ${letter.queue}` : "", (letter.count ?? 0) > 1 ? `, ${letter.count} times, first` : ""];
    events.push({ at: letter.at ?? 0, text: `${reasonInWords(letter.reason)}${where}${times}${when(letter.at)}.` });
  }
  const address = `${exchange ? `the exchange ${exchange}` : "the default exchange"}, with ${key ? `the routing key ${key}` : "no routing key"}`;
  return [
    ...(letter?.has_address === false ? [] : [`It was published to ${address}.`]),
    ...events.sort((one, other) => Math.floor(one.at) - Math.floor(other.at)).map((event) => event.text),
    ...(parking || letter ? [] : ["It has no record of a failure."]),
    ...(parking?.auto_replayed ? ["It has had its one automatic replay."] : []),
    ...(duplicates ? [`The queue also holds ${counted(duplicates, "exact duplicate")} of it.`] : []),
  ];
}

/**
 * @param {string} title
 * @param {[string, unknown][]} pairs
 */
function fields(title, pairs) {
  const rows = pairs.map(([key, value]) =>
    h("div", {}, h("dt", {}, plain(key)), h("dd", {}, plain(typeof value === "string" ? value : JSON.stringify(value)))),
  );
  return h("section", {}, h("h2", {}, title), rows.length ? h("dl.card.fields", {}, rows) : h("p.card.padded.quiet", {}, "None"));
}
