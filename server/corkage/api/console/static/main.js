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

function showStale(reason) {
  document.body.classList.toggle("stale", Boolean(reason));
  byId("stale").hidden = !reason;
  patch(byId("stale"), reason);
}

function draw() {
  const isShown = Boolean(overview) && !isLocked;
  const isStale = outage !== null;
  const since = answeredAt ? ` What you see is stale, from ${answeredAt.toLocaleTimeString()}.` : "";
  showStale(isStale && `The server does not answer (${outage}).${since}`);
  byId("forget").hidden = apiKey.get() === null;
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
  await currentPage()?.page.fetchDetails();
  draw();
}

async function poll() {
  const key = apiKey.get();
  try {
    overview = await get("console-api/overview");
    [answeredAt, isLocked, outage] = [new Date(), false, null];
    traffic.add(overview);
  } catch (error) {
    isLocked ||= error.status === 401 && key === apiKey.get();
    outage = error.status === 401 ? null : error.message;
    traffic.interrupt();
  }
  clearTimeout(nextPoll);
  // Each call with a wrong key would count as a refusal in the server's metrics, so polls wait for a new key.
  if (!isLocked || outage !== null) nextPoll = setTimeout(poll, POLL_MILLISECONDS);
  draw();
  if (!isLocked && outage === null) await refresh();
}

// A page that has stopped drawing must not look current. That can happen when the server is upgraded under an open tab.
addEventListener("unhandledrejection", ({ reason }) =>
  showStale(`The console has failed (${reason.message}). What you see may be stale, so load the page again.`));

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
  for (const page of pages.values()) page.stopStream();
  draw();
  if (isLocked) return;
  // With OVMS's API_KEY only some models need the key, so the question does not follow the reader to another page.
  byId("key").replaceChildren();
  scrollTo(0, 0);
  if (!list.keepsFocus()) document.querySelector("h2")?.focus({ preventScroll: true });
  refresh();
});

poll();
