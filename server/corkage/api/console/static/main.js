// Polls the server, and shows the page that the address names.

import { failure, html, note, patch } from "./dom.js";
import { keyForm } from "./key_form.js";
import { ModelList } from "./model_list.js";
import { ModelPage } from "./model_page.js";
import { drawOverview } from "./overview_page.js";
import { apiKey, get } from "./server.js";
import { Traffic } from "./traffic.js";

const POLL_MILLISECONDS = 1000;
const byId = (id) => document.getElementById(id);
const askedName = () => new URLSearchParams(location.hash.slice(1)).get("model");

const list = new ModelList(document.querySelector("nav"));
const traffic = new Traffic();
// A page is kept once it has been opened, so nothing that was typed or answered is lost while its model is away.
const pages = new Map();
const otherPage = html("div", { class: "page" });
let overview = null;
let answeredAt = null;
// This says why the last poll failed. While it is set, all that is shown is stale.
let outage = null;
let isLocked = false;
let nextPoll = null;

function currentPage() {
  const model = overview?.models.find((each) => each.name === askedName());
  if (model && !pages.has(model.name)) pages.set(model.name, new ModelPage(model.name, refresh));
  return model && { model, page: pages.get(model.name) };
}

function draw() {
  const isShown = Boolean(overview) && !isLocked;
  const isStale = outage !== null;
  document.body.classList.toggle("stale", isStale);
  byId("forget").hidden = apiKey.get() === null;
  byId("stale").hidden = !isStale;
  patch(byId("stale"), isStale && `The server does not answer (${outage}).`,
    isStale && overview && ` What you see is stale, from ${answeredAt.toLocaleTimeString()}.`);
  patch(byId("server"), isShown && !isStale && `${overview.version} · ${overview.phase}`);
  list.element.hidden = byId("page").hidden = byId("read-error").hidden = !isShown;
  if (!isShown) return;

  patch(byId("read-error"), overview.read_error &&
    failure("The list of models cannot be read, so the server keeps the one that it had.\n", overview.read_error));
  const { model, page } = currentPage() ?? {};
  list.draw(overview.models, askedName(), isStale);
  if (page) page.draw(model, traffic, isStale);
  else patch(otherPage, askedName() === null ? drawOverview(overview.models, traffic, isStale) : noSuchModel());
  const element = page?.element ?? otherPage;
  if (!element.isConnected) byId("page").replaceChildren(element);
}

const noSuchModel = () => [
  html("h2", { tabindex: -1 }, "No such model"),
  note("This server has no model named “", askedName(), "”. ", html("a", { href: "#" }, "See what it serves.")),
];

async function refresh() {
  // A failure here shows at the next poll.
  await currentPage()?.page.fetchDetails().catch(() => {});
  draw();
}

async function poll() {
  try {
    overview = await get("console-api/overview");
    [answeredAt, isLocked] = [new Date(), false];
    traffic.add(overview);
    await currentPage()?.page.fetchDetails();
    outage = null;
  } catch (error) {
    isLocked ||= error.status === 401;
    outage = error.status === 401 ? null : error.message;
    traffic.interrupt();
  }
  draw();
  clearTimeout(nextPoll);
  // Each call with a wrong key would count as a refusal in the server's metrics, so polls wait for a new key.
  if (!isLocked || outage !== null) nextPoll = setTimeout(poll, POLL_MILLISECONDS);
}

addEventListener("keyrefused", () => {
  if (byId("key").hasChildNodes()) return;
  byId("key").append(keyForm(() => {
    byId("key").replaceChildren();
    poll();
  }));
  byId("key").querySelector("input").focus();
});

byId("forget").addEventListener("click", () => {
  apiKey.forget();
  // Loading the page again also drops everything that the key has shown.
  location.reload();
});

addEventListener("hashchange", () => {
  // A browser opens only six connections to a server, so streams that ran on unseen could starve the polls.
  for (const page of pages.values()) page.stop();
  draw();
  if (isLocked) return;
  scrollTo(0, 0);
  if (!list.keepsFocus()) document.querySelector("h2")?.focus({ preventScroll: true });
  refresh();
});

poll();
