// Actions that run in the console's process: starting them, and showing how they go.

/** @import { Place, Task } from "./api.js" */
/** @import { Content } from "./dom.js" */
import { call } from "./api.js";
import { banner, button, h } from "./dom.js";
import { count, counted, plain, sentence, span } from "./format.js";

/** Those that this tab began and has not seen end. */
const awaited = new Set();
/** @type {string | null} */
let refusal = null;

export const refresh = () => dispatchEvent(new Event("refresh"));

/**
 * @param {string} name
 * @param {unknown} request
 */
export async function begin(name, request) {
  /** @type {number} */
  const number = await call(name, request);
  awaited.add(number);
  refresh();
  return number;
}

/**
 * Waits for a task's end, and throws its error.
 * @param {number} number
 */
export async function succeeded(number) {
  for (;;) {
    const report = /** @type {Task[]} */ (await call("tasks")).find((task) => task.number === number)?.report;
    if (report?.error) throw new Error(report.error);
    if (report !== null) return;
    await new Promise((resume) => setTimeout(resume, 200));
  }
}

/**
 * For a call that has no dialog in which to fail.
 * @param {string} name
 * @param {unknown} request
 */
export async function attempt(name, request) {
  refusal = await call(name, request).then(() => null, (error) => (error.status > 401 ? error.message : null));
  refresh();
}

/** @param {Place} place */
export const readAgain = (place) => attempt("read-again", place);

/** @param {number} number */
export const end = (number) => attempt("end-task", number);

/**
 * Finishes what the operator asked for. Nothing else makes a tab read a queue.
 * @param {Task[]} tasks
 */
export function followUp(tasks) {
  for (const task of tasks.filter((task) => task.report && awaited.delete(task.number))) {
    if (task.report?.needs_look) readAgain(task.place);
    if (task.report?.ticket) download(task).click();
    refresh();
  }
}

/** @param {Task} task */
const download = ({ place, report }) =>
  h("a", { href: `/exports/${report?.ticket}`, download: `${place.queue.replace(/[^\w.-]/g, "_")}.jsonl` }, "Download");

/** @param {Task} task */
function running({ action, progress: { read, total, removed, watches_until: until, is_cancelled: isCancelled } }) {
  const done = removed > 0 && `${counted(removed)} ${action === "replay" ? "replayed" : "removed"}`;
  const words = [done, until ? `watching for ${span((until - Date.now()) / 1000)} more` : total > 0 && `${count(read)} of ${count(total)} read`];
  const isCounted = total > 0 && !until;
  return [
    h("progress", { max: isCounted && total, value: isCounted && read, "aria-label": "Progress" }),
    h("p", {}, isCancelled ? "Stopping, and putting the rest back…" : words.filter(Boolean).join(", ") || "Working…"),
  ];
}

/** @param {string} note */
const isWarning = (note) => note.startsWith("warning");

/**
 * @param {Task} task
 * @param {Content} remedy
 */
function card(task, remedy) {
  const { number, action, place, progress, report } = task;
  const tone = !report ? "note" : report.error ? (progress.is_cancelled ? "warn" : "bad") : report.fell_short ? "warn" : "good";
  const error = report?.error && (progress.is_cancelled && report.error.startsWith("interrupted") ? "Cancelled. No message was lost." : report.error);
  return h(
    `section.task.${tone}`,
    { "data-key": number },
    h(
      "div.heading",
      {},
      h("strong", {}, `${action[0].toUpperCase()}${action.slice(1)}: ${plain(place.queue)}`),
      h("div.actions", {}, button(report ? "Dismiss" : "Cancel", () => end(number), { disabled: !report && progress.is_cancelled })),
    ),
    h("div", {}, !report && running(task)),
    h("div", { role: "status" }, report?.sentences.map((text) => h("p", {}, plain(text))), error && h("p.problem", {}, sentence(error)), remedy, report?.ticket && download(task)),
    progress.notes.filter(isWarning).map((note) => h("small", {}, plain(note))),
  );
}

/**
 * @param {Task[]} tasks
 * @param {Place} place Its own reading is shown on its page.
 * @param {(task: Task) => Content} remedy What the operator can do about a task that has stopped.
 */
export function tray(tasks, place, remedy) {
  const others = tasks.filter((task) => task.action !== "reading" || (!task.report && task.place.queue !== place.queue));
  // A success gives way to the next action, and stays on its queue's pages. The receipts keep it.
  const isLatest = (/** @type {Task} */ task) => task === others.at(-1) && task.place.queue === place.queue;
  const shown = others.filter((task) => isLatest(task) || !task.report || task.report.error || task.progress.notes.some(isWarning));
  const dismiss = () => ((refusal = null), refresh());
  return h("aside.tasks", { "aria-label": "Actions" }, refusal && banner("bad", sentence(refusal), " ", button("Dismiss", dismiss)), shown.reverse().map((task) => card(task, remedy(task))));
}
