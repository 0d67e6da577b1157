// Each action says what it will do, and waits for a yes.

/** @import { Place, Row, Selection, Task } from "./api.js" */
/** @import { Attributes, Content } from "./dom.js" */
import { jsonProblem } from "./body.js";
import { banner, button, h } from "./dom.js";
import { counted, plain, sentence } from "./format.js";
import { amend } from "./route.js";
import { begin, succeeded } from "./tasks.js";

/**
 * The messages that an action takes: `count` of them, as they were in the look with that number.
 * @typedef {{ place: Place, selection: Selection, look: number, count: number, words: string, queues: string[],
 *   unexplained?: number }} Target
 */

const SAMPLE = 10;

/**
 * It stays open, with what was typed, if `act` fails.
 * @param {string} title
 * @param {Content[]} content
 * @param {{ label: string, kind?: string, isAllowed?: (form: FormData) => boolean }} yes
 * @param {(form: FormData) => Promise<unknown>} act
 */
function ask(title, content, { label, kind = "primary", isAllowed = () => true }, act) {
  const [problem, submit] = [h("div"), /** @type {HTMLButtonElement} */ (h(`button.${kind}`, { type: "submit" }, label))];
  const buttons = h("div.actions", {}, button("Cancel", () => dialog.close()), submit);
  const form = /** @type {HTMLFormElement} */ (h("form", {}, h("h2", { id: "question" }, title), ...content, problem, buttons));
  const dialog = /** @type {HTMLDialogElement} */ (h("dialog", { "aria-labelledby": "question" }, form));
  const review = () => (submit.disabled = !isAllowed(new FormData(form)));
  form.oninput = review;
  form.onsubmit = async (event) => {
    event.preventDefault();
    submit.disabled = true;
    await act(new FormData(form)).then(
      () => dialog.close(),
      (error) => problem.replaceChildren(banner("bad", sentence(error.message))),
    );
    review();
  };
  dialog.onclose = () => dialog.remove();
  document.body.append(dialog);
  review();
  dialog.showModal();
}

/**
 * @param {string} label
 * @param {Attributes} attributes
 */
const field = (label, attributes) => h("label", {}, label, h("input", { autocomplete: "off", ...attributes }));

/**
 * @param {Target} target
 * @param {Record<string, unknown>} deed
 */
async function act({ place, selection, look, count }, deed) {
  const task = await begin("act-on-messages", { place, selection, look, count, ...deed });
  // What was typed must outlast a failure.
  if (deed.action === "edit") await succeeded(task);
  if (selection.message && deed.action !== "export") amend({ message: "" });
}

/** @param {Target} target */
export function askReplay(target) {
  const to = target.queues.length ? target.queues.map(plain).join(", ") : "the queue that failed each";
  const choice = (/** @type {string} */ value, /** @type {Content} */ label, checked = false) =>
    h("label.choice", {}, h("input", { type: "radio", name: "extent", value, checked }), label);
  const sample = h("input", { type: "number", name: "sample", min: 1, max: target.count, value: SAMPLE, required: true, "aria-label": "Size of the sample" });
  const content = [
    h("p", {}, `This sends ${target.count > SAMPLE ? "a sample or all of " : ""}${target.words} back to ${to}, and to no other queue. Each gets a fresh count, and leaves this list once the broker has its copy.`),
    target.place.dead_letters &&
      h("p", {}, "They go over AMQP 0-9-1. One that came over AMQP 1.0 loses its subject, to, expiry time and footer, and its ids and numbers may change their type."),
    target.count > SAMPLE &&
      h("fieldset", {}, h("legend", {}, "How many"), choice("sample", ["Try the first", sample], true), choice("all", `All ${counted(target.count)}`)),
    h(
      "div.columns",
      {},
      target.count > 1 && field("Messages a second", { type: "number", name: "rate", min: 0.01, step: "any", value: 100, placeholder: "no limit" }),
      field("Then watch for failures, in seconds", { type: "number", name: "watch", min: 0, max: 3600, value: 20, required: true }),
    ),
  ];
  ask(`Replay ${target.count > 1 ? "these messages" : "this message"}?`, content, { label: "Replay" }, (form) =>
    act(target, {
      action: "replay",
      sample: form.get("extent") === "sample" ? Number(form.get("sample")) : null,
      rate: form.get("rate") || null,
      watch_seconds: Number(form.get("watch")),
    }),
  );
}

/** @param {Target} target */
export function askExport(target) {
  const words = `This saves ${target.words} as JSON Lines, which damper failed import reads. Nothing is removed.`;
  ask("Export to a file?", [h("p", {}, words)], { label: "Export" }, () => act(target, { action: "export" }));
}

/** @param {Target} target */
export function askPurge(target) {
  const { queue } = target.place;
  const content = [
    h("p", {}, `This deletes ${target.words} for good. Messages that came after the queue was read are left alone. To keep a copy, export first.`),
    target.unexplained ? banner("bad", `No failure is recorded on ${counted(target.unexplained)}. This may be live work whose consumer is down.`) : null,
    h("label", {}, h("span", {}, "Type ", h("code", {}, plain(queue)), " to confirm"), h("input", { name: "confirmation", autocomplete: "off", autocapitalize: "off", spellcheck: "false" })),
  ];
  const isAllowed = (/** @type {FormData} */ form) => [queue, plain(queue)].includes(String(form.get("confirmation")).trim());
  ask(`Purge ${counted(target.count)}?`, content, { label: "Purge", kind: "danger.solid", isAllowed }, () =>
    act(target, { action: "purge", confirmation: queue }),
  );
}

/**
 * @param {Target} target
 * @param {string | null} body Null if it cannot be edited here.
 * @param {string} headers
 */
export function askEdit(target, body, headers) {
  const area = (/** @type {string} */ name, /** @type {string} */ text, /** @type {number} */ rows) =>
    /** @type {HTMLTextAreaElement} */ (h("textarea", { name, rows, spellcheck: "false" }, text));
  const [bodyArea, headersArea, warning] = [area("body", body ?? "", 10), area("headers", headers, 5), h("div", { role: "status" })];
  // A text area turns every line break into a line feed.
  const [firstBody, firstHeaders, lineBreak] = [bodyArea.value, headersArea.value, body?.includes("\r\n") ? "\r\n" : "\n"];
  bodyArea.oninput = () => {
    const problem = !jsonProblem(firstBody) && jsonProblem(bodyArea.value);
    warning.replaceChildren(problem ? banner("warn", `The body was JSON, and this is not: ${problem}`) : "");
  };
  const content = [
    h("p", {}, `A mended copy replaces ${target.words}, and stays here until you replay it.`),
    firstBody.replaceAll("\n", lineBreak) !== body ? banner("note", "This body is binary or large, or has line breaks that a browser would change. To change it, use damper failed edit --body FILE.") : h("label", {}, "Body", bodyArea),
    warning,
    h("label", {}, "Headers, as JSON", headersArea),
  ];
  const changes = () => ({
    body: bodyArea.value === firstBody ? null : bodyArea.value.replaceAll("\n", lineBreak),
    headers: headersArea.value === firstHeaders ? null : headersArea.value,
  });
  const isAllowed = () => Object.values(changes()).some((text) => text !== null);
  ask("Edit this message", content, { label: "Replace it", isAllowed }, () => act(target, { action: "edit", ...changes() }));
}

/**
 * The button that lifts the delivery limit at which a task has stopped, if there is one.
 * @param {Task} task
 * @param {boolean} isReadOnly
 */
export function liftButton({ place, progress: { liftable: queue }, report }, isReadOnly) {
  if (!queue || !report?.error || isReadOnly) return null;
  const words = `This sets a policy for ${plain(queue)} alone. It keeps the keys of the policy that applies now, and raises the delivery limit out of reach. Leave it in place: each look counts as a delivery.`;
  const lift = () => begin("lift-limit", { place, queue });
  return button("Lift the limit", () => ask("Lift the delivery limit?", [h("p", {}, words)], { label: "Lift it" }, lift), { kind: "primary" });
}

/**
 * @param {"retry" | "pause" | "resume"} action
 * @param {Place} place
 * @param {Row} row
 */
export function askOnQueue(action, place, { waiting, paused }) {
  const queue = plain(place.queue);
  const [label, words] = {
    retry: ["Retry now", `All that waits for a retry in ${queue}, about ${counted(waiting)}, becomes due in every sidecar. Retries stay under the rate${paused ? ", and none goes until you resume them" : ""}. Parked messages stay parked.`],
    pause: ["Pause", `Every sidecar stops retrying in ${queue} until you resume. New messages are still delivered, and those that fail wait.`],
    resume: ["Resume", `Every sidecar retries in ${queue} again, under the rate.`],
  }[action];
  ask(`${label}${action === "retry" ? "" : " retries"}?`, [h("p", {}, words)], { label }, () => begin("act-on-queue", { place, action }));
}
