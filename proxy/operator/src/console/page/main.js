// Follows the address, asks the console's process for what that page shows, and draws it.

/** @import { Message, Overview, Page, Receipt, Refused, Task } from "./api.js" */
/** @import { Route } from "./route.js" */
import { call, takeToken } from "./api.js";
import { liftButton } from "./dialogs.js";
import { badge, banner, button, empty, h, loading, update } from "./dom.js";
import { plain, sentence } from "./format.js";
import { messagePage } from "./message.js";
import { overviewPage } from "./overview.js";
import { queuePage } from "./queue.js";
import { receiptsPage } from "./receipts.js";
import { current } from "./route.js";
import { attempt, followUp, tray } from "./tasks.js";

const BUSY_MILLIS = 300;
const QUIET_MILLIS = 2500;
const THEMES = ["auto", "light", "dark"];

/**
 * One of the console's answers, kept while it is asked for again. Only the latest question counts.
 * @template T
 */
class Answer {
  /** @type {T | undefined} */
  value;
  /** @type {Refused | undefined} */
  error;
  #asked = 0;
  isAwaited = false;

  /** @param {string} name @param {unknown} [request] */
  async ask(name, request) {
    const number = ++this.#asked;
    this.isAwaited = true;
    const outcome = await call(name, request).then((value) => ({ value, error: undefined }), (error) => ({ error }));
    if (number !== this.#asked) return;
    Object.assign(this, outcome, { isAwaited: false });
    draw();
  }
}

/** @type {Answer<Overview>} */
const overview = new Answer();
/** @type {Answer<Task[]>} */
const tasks = new Answer();
/** @type {Answer<Page | null>} */
let page = new Answer();
/** @type {Answer<{ look: Task, message: Message | null } | null>} */
let message = new Answer();
/** @type {Answer<{ count: number, receipts: Receipt[] }>} */
const receipts = new Answer();
/** @type {Route | undefined} */
let route;
let [timer, isOpening, wantsFocus, lastRequest] = [0, false, false, ""];

async function navigate() {
  const hadToken = location.hash.startsWith("#token=");
  takeToken();
  const [before, now] = [hadToken ? undefined : route, current()];
  route = now;
  const isNewPlace = JSON.stringify(before?.place) !== JSON.stringify(now.place);
  if (isNewPlace) page = new Answer();
  if (isNewPlace || before?.message !== now.message) message = new Answer();
  if (isNewPlace || before?.view !== now.view) {
    wantsFocus = Boolean(before);
    scrollTo(0, 0);
    if (now.view === "receipts") receipts.ask("receipts");
  }
  draw();
  if (isNewPlace && now.place.queue) {
    isOpening = true;
    await attempt("open", now.place);
    isOpening = false;
  }
  poll();
}

/** None of these calls reads a failed queue. */
async function poll() {
  clearTimeout(timer);
  if (!route || isOpening) return;
  const { view, place, search, cause, page: number, message: identity } = route;
  // A broker that hangs must not hold up the rest.
  const request = view === "overview" ? { search } : { queue: place.queue };
  if (!overview.isAwaited || JSON.stringify(request) !== lastRequest) overview.ask("overview", request);
  lastRequest = JSON.stringify(request);
  await tasks.ask("tasks");
  followUp(tasks.value ?? []);
  if (view === "queue") await page.ask("page", { place, selection: { cause, search }, page: number });
  if (view === "message") await message.ask("message", { place, selection: { message: identity } });
  const isBusy = !tasks.error && (tasks.value?.some((task) => !task.report) || (view === "queue" && page.value?.unsearched));
  clearTimeout(timer);
  if (!document.hidden) timer = window.setTimeout(poll, isBusy ? BUSY_MILLIS : QUIET_MILLIS);
}

/** @param {Route} route */
function content(route) {
  const answer = { overview, receipts, queue: page, message }[route.view];
  const failure = answer.error ?? overview.error;
  if (!overview.value || answer.value === undefined) {
    const again = button("Try again", () => (route.view === "receipts" ? receipts.ask("receipts") : poll()));
    return [failure ? empty("This page cannot be shown", sentence(failure.message), " ", again) : loading("Loading")];
  }
  const named = overview.value.named?.row.queue === route.place.queue ? overview.value.named : null;
  if (route.view === "queue") return queuePage({ ...overview.value, named }, page.value ?? null, route);
  if (route.view === "message") return messagePage(message.value ?? null, route, overview.value.read_only);
  if (route.view === "receipts" && receipts.value) return receiptsPage(receipts.value, route, () => receipts.ask("receipts"));
  return overviewPage(overview.value, route);
}

/** @param {Route} route */
function header({ view }) {
  const [about, theme] = [overview.value, localStorage.getItem("damper-theme") ?? "auto"];
  const nextTheme = () => (localStorage.setItem("damper-theme", THEMES[(THEMES.indexOf(theme) + 1) % THEMES.length]), draw());
  document.documentElement.dataset.theme = theme;
  return h(
    "header",
    {},
    h("a.brand", { href: "#/" }, h("img", { src: "/icon.svg", alt: "", width: 22, height: 22 }), "damper"),
    h(
      "nav",
      { "aria-label": "Main" },
      h("a", { href: "#/", "aria-current": view !== "receipts" && "page" }, "Queues"),
      h("a", { href: "#/receipts", "aria-current": view === "receipts" && "page" }, "Receipts"),
    ),
    h("span.about", {}, about?.read_only && badge("note", "read-only"), about && plain(`${about.user} · vhost ${about.vhost} · ${about.broker}`)),
    button(`Theme: ${theme}`, nextTheme, { kind: "subtle" }),
  );
}

function draw() {
  if (!route) return;
  const lost = tasks.error ?? (route.view === "receipts" && receipts.value ? receipts.error : undefined);
  const problem = lost?.message ?? (overview.value?.problem && `${sentence(overview.value.problem)} These are the last figures.`);
  const locked = empty("This console needs its link", "Open the link that damper console printed. Its token is new at each start.");
  const isLocked = tasks.error?.status === 401;
  const main = h(
    "main",
    {},
    h("div", {}, !isLocked && problem && banner("bad", sentence(problem))),
    h("div", { "data-key": route.view }, isLocked ? locked : content(route)),
  );
  const app = /** @type {HTMLElement} */ (document.getElementById("app"));
  const remedy = (/** @type {Task} */ task) => liftButton(task, overview.value?.read_only ?? true);
  update(app, h("div", {}, header(route), main, tray(tasks.value ?? [], route.place, remedy)));
  document.title = `${plain(route.place.queue) || (route.view === "receipts" ? "Receipts" : "Queues")} · damper`;
  const heading = app.querySelector("h1");
  if (wantsFocus && heading) heading.focus({ preventScroll: true });
  wantsFocus &&= !heading;
}

addEventListener("hashchange", navigate);
addEventListener("refresh", () => (draw(), poll()));
document.addEventListener("visibilitychange", () => document.hidden || poll());
addEventListener("keydown", (event) => {
  if (event.key !== "/" || document.activeElement?.matches("input, textarea") || document.querySelector("dialog")) return;
  event.preventDefault();
  document.getElementById("search")?.focus();
});
navigate();
