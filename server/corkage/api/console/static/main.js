// The list of models, and the polling that keeps the page current.

import { html } from "./dom.js";
import { keyForm } from "./key_form.js";
import { ModelPage } from "./model_page.js";
import { get } from "./server.js";

const POLL_MILLISECONDS = 1000;
const [serverLine, list, main] = ["server", "models", "model"].map((id) => document.getElementById(id));
let statuses = {};
let listed = "";
let page = null;

function stateOf({ model_version_status: versions, error }) {
  const has = (state) => versions.some((version) => version.state === state);
  if (has("AVAILABLE")) return "ready";
  if (error || versions.some((version) => version.status.error_code !== "OK")) return "failed";
  return has("LOADING") || !versions.length ? "loading" : "unloaded";
}

function show() {
  const names = Object.keys(statuses);
  const asked = new URLSearchParams(location.hash.slice(1)).get("model");
  const chosen = names.includes(asked) ? asked : (page?.name ?? names.find((n) => stateOf(statuses[n]) === "ready") ?? names[0]);
  const states = names.map((name) => [name, stateOf(statuses[name])]);
  // Rebuilt only on a change, so that a link keeps the keyboard's focus.
  if (listed !== (listed = JSON.stringify([states, chosen]))) {
    list.replaceChildren(
      ...states.map(([name, state]) =>
        html("a", { href: `#${new URLSearchParams({ model: name })}`, "aria-current": name === chosen },
          html("span", {}, name), html("span", { class: `state ${state}` }, state))),
    );
  }
  if (!names.includes(chosen)) {
    page = null;
    main.replaceChildren(html("p", { class: "note" }, "No model is configured."));
    return;
  }
  if (page?.name !== chosen) {
    page?.leave();
    page = new ModelPage(chosen, main);
  }
  return page.update(statuses[chosen], stateOf(statuses[chosen]));
}

async function poll() {
  try {
    const [server, config] = await Promise.all([get("v2"), get("v1/config")]);
    statuses = config;
    serverLine.replaceChildren(`version ${server.version}`);
    serverLine.className = "";
    await show();
  } catch (error) {
    if (error.status === 401) {
      page?.leave();
      page = null;
      main.replaceChildren(keyForm(poll));
      return;
    }
    serverLine.replaceChildren(`No answer: ${error.message}`);
    serverLine.className = "failed";
  }
  setTimeout(poll, POLL_MILLISECONDS);
}

addEventListener("hashchange", show);
poll();
