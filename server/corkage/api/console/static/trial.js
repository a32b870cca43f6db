// Sends the request of a form, and says how it ended.
//
// A form has an `element` to fill in, and `request(target, { isSample })`, which gives the call and its snippets, or throws
// with what is wrong. Its `show(response, answer, outcome, sent)` writes into the element `answer`, may note the `version`
// and a `remark` in `outcome`, and gets back what its request had as `sent`. A form whose answers add up, as a chat's do,
// has an `answer` element of its own.

import { failure, html, note, patch, section } from "./dom.js";
import { call } from "./server.js";
import { copyButton } from "./sharing.js";
import { taskForm } from "./task_forms.js";
import { fieldsForm, jsonForm } from "./tensor_forms.js";
import { milliseconds } from "./wording.js";

export class Trial {
  #target;
  // Each form is kept under a description of what it asks for, and so survives a reload or a change of version.
  #forms = new Map();
  // Each choice of form has the function that gives it, since the JSON form is made only when it is first chosen.
  #offered = new Map();
  #form = null;
  #running = null;
  #modes = html("div", { class: "modes", role: "radiogroup", "aria-label": "Form", change: () => this.#showForm() });
  #fields = html("div");
  #send = html("button", { click: (event) => event.detail > 1 && event.preventDefault() }, "Send");
  #stop = html("button", { type: "button", class: "quiet", hidden: "", click: () => this.#running.controller.abort() }, "Stop");
  #mistake = html("div", { id: "mistake", role: "alert" });
  #snippets = { curl: html("pre", { id: "curl" }), python: html("pre", { id: "python" }) };
  #snippetsAreFor = null;
  #ending = html("div", { id: "ending", role: "status" }, note("Nothing has been sent yet."));
  #answer = html("div", { id: "answer" });
  #answerSection = section("Answer", this.#ending, this.#answer);

  constructor(target) {
    this.#target = target;
    const submit = (event) => {
      event.preventDefault();
      if (!this.#running) this.#submit();
    };
    const snippet = (title, text) => html("details", { toggle: () => this.#drawSnippets() },
      html("summary", {}, `The same with ${title}`), text, copyButton(() => text.textContent, `Copy the ${title} snippet`));
    this.element = html("div", { class: "columns trial", hidden: "" },
      section("Try it", this.#modes,
        html("form", { submit, input: () => this.#drawSnippets() }, this.#fields, html("div", { class: "buttons" }, this.#send, this.#stop), this.#mistake),
        snippet("curl", this.#snippets.curl), snippet("Python", this.#snippets.python)),
      this.#answerSection);
  }

  offer({ inputs, task }, isStreaming) {
    const ports = inputs.map(({ name, datatype, shape, partial_shape: sizes }) => ({ name, datatype, shape, sizes }));
    const areTyped = ports.length > 0 && ports.every(({ datatype }) => datatype !== "INVALID");
    const fields = () => this.#kept(["fields", ports, isStreaming], () => fieldsForm(ports, isStreaming));
    const json = () => this.#kept(["json", ports, isStreaming], () => jsonForm(ports, isStreaming, areTyped ? fields() : null));
    this.#offered = new Map();
    if (task) this.#offered.set("Task", () => this.#kept([task.name, task.chat, task.takes_images, task.voices, task.languages], () => taskForm(task)));
    if (areTyped) this.#offered.set("Fields", fields);
    if (ports.length || !task) this.#offered.set("JSON", json);
    const choice = (title) => html("label", { "data-key": title }, html("input", { type: "radio", name: "mode", value: title }), ` ${title}`);
    patch(this.#modes, [...this.#offered.keys()].map(choice));
    if (!this.#modes.querySelector(":checked")) this.#modes.querySelector("input").checked = true;
    this.#modes.hidden = this.#offered.size < 2;
    this.element.hidden = false;
    this.#showForm();
  }

  // Any other request ends by itself, so it may run on while another page is open.
  stopStream() {
    if (this.#running?.isStreaming) this.#running.controller.abort();
  }

  #kept(facts, make) {
    const description = JSON.stringify(facts);
    if (!this.#forms.has(description)) this.#forms.set(description, make());
    return this.#forms.get(description);
  }

  #showForm() {
    const form = this.#offered.get(this.#modes.querySelector(":checked").value)();
    const hasChanged = form !== this.#form || this.#target().version !== this.#snippetsAreFor;
    if (form !== this.#form) {
      carryTypedText(this.#fields, form.element);
      this.#fields.replaceChildren(form.element);
      if (form.answer) this.#answer.replaceChildren(form.answer);
    }
    this.#form = form;
    if (hasChanged) this.#drawSnippets();
  }

  #drawSnippets() {
    const target = this.#target();
    this.#snippetsAreFor = target.version;
    for (const [language, text] of Object.entries(this.#snippets)) {
      // Writing out a large request takes a while, which would slow typing for nothing.
      if (!text.parentElement.open) continue;
      try {
        patch(text, this.#form.request(target, { isSample: true })[language]());
      } catch (error) {
        patch(text, `# ${error.message}`);
      }
    }
  }

  // A mistake in the form sends nothing, and so leaves the last answer where it is.
  #submit() {
    try {
      const request = this.#form.request(this.#target(), { isSample: false });
      this.#mistake.replaceChildren();
      this.#run(this.#form, request);
    } catch (error) {
      this.#mistake.replaceChildren(failure(error.message));
    }
  }

  async #run(form, { path, options, sent, isStreaming }) {
    const [outcome, started, controller] = [{}, performance.now(), new AbortController()];
    const took = () => milliseconds(performance.now() - started);
    this.#setRunning({ controller, isStreaming });
    this.#ending.replaceChildren(note("Waiting for the answer…"));
    if (!form.answer) this.#clearAnswer();
    try {
      const response = await call(path, { method: "POST", ...options(), signal: controller.signal });
      outcome.version = response.headers.get("corkage-model-version");
      if (response.status === 204) {
        this.#ending.replaceChildren(note("No content: the pipeline found nothing to work on."));
      } else {
        const showing = form.show(response, this.#answer, outcome, sent);
        this.#ending.replaceChildren(note("Answering…"));
        this.#answerSection.scrollIntoView({ block: "nearest" });
        await showing;
        this.#ending.replaceChildren(note(`Version ${outcome.version} answered in ${took()}. `, outcome.remark));
      }
    } catch (error) {
      const source = outcome.version && note(`It came from version ${outcome.version}.`);
      this.#ending.replaceChildren(html("div", {}, error.name === "AbortError" ? note(`Stopped after ${took()}.`) : failure(reasonOf(error)), source));
    }
    // This ends a stream that the form has given up on.
    controller.abort();
    this.#setRunning(null);
    this.#drawSnippets();
  }

  #setRunning(running) {
    this.#running = running;
    if (document.activeElement === this.#stop) this.#send.focus({ preventScroll: true });
    this.#stop.hidden = !running;
    // A button that is really disabled would lose the focus.
    this.#send.ariaDisabled = running ? "true" : null;
  }

  #clearAnswer() {
    for (const media of this.#answer.querySelectorAll("[src]")) URL.revokeObjectURL(media.src);
    this.#answer.replaceChildren();
  }
}

// Another version may have inputs of other shapes, and so another form. What was typed for an input goes along.
function carryTypedText(from, to) {
  const isEdited = (area) => area.value !== area.defaultValue;
  const typed = new Map([...from.querySelectorAll("textarea[data-key]")].filter(isEdited).map((area) => [area.dataset.key, area.value]));
  for (const area of to.querySelectorAll("textarea[data-key]")) {
    if (!isEdited(area) && typed.has(area.dataset.key)) area.value = typed.get(area.dataset.key);
  }
}

// A browser reports every failure of the network as a TypeError, with next to no words.
const reasonOf = (error) => (error instanceof TypeError ? `The call to the server broke off (${error.message}).` : error.message);
