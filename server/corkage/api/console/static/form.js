// Sends a request and shows its answer.

import { html, section, table } from "./dom.js";
import { fieldFor, parseExactly, tensorsField } from "./fields.js";
import { call, modelPath } from "./server.js";
import { asCurl, asPython, requestOptions } from "./snippets.js";

const [SHOWN_VALUES, SHOWN_ANSWERS, SHOWN_CLASSES] = [24, 50, 5];

export class RequestForm {
  #answer = html("div", { id: "answer", "aria-live": "polite" }, html("p", { class: "note" }, "Nothing has been sent yet."));
  #snippets = html("div");
  #button = html("button", {}, "Send");
  #running = null;

  constructor(model, { inputs: ports, labels }, streams) {
    Object.assign(this, { model, labels, streams });
    const areKnown = ports.length > 0 && ports.every((port) => port.datatype !== "INVALID");
    this.fields = areKnown ? ports.map(fieldFor) : [tensorsField(ports)];
    const submit = (event) => {
      event.preventDefault();
      if (this.#running) this.stop();
      else this.#send();
    };
    this.element = html("div", { class: "columns" },
      section("Try it", html("form", { submit }, this.fields.map((field) => field.element), this.#button), this.#snippets),
      section("Answer", this.#answer));
  }

  stop() {
    this.#running?.abort();
  }

  async #send() {
    this.#running = new AbortController();
    this.#button.textContent = "Stop";
    this.#answer.replaceChildren();
    try {
      const tensors = this.fields.flatMap((field) => field.read());
      const path = `${modelPath(this.model)}/${this.streams ? "infer_stream" : "infer"}`;
      const snippets = { curl: asCurl(path, tensors), Python: asPython(this.model, tensors, this.streams) };
      this.#snippets.replaceChildren(...Object.entries(snippets).map(([name, text]) =>
        html("details", {}, html("summary", {}, `The same with ${name}`), html("pre", { id: name.toLowerCase() }, text))));
      const labels = this.labels;
      const started = performance.now();
      const response = await call(path, { ...requestOptions(tensors), signal: this.#running.signal });
      if (response.status === 204) this.#answer.append(html("p", {}, "No content: the pipeline found nothing to work on."));
      else if (this.streams) await this.#showEvents(response, labels);
      else this.#answer.append(...answer(await response.text(), labels));
      this.#answer.append(html("p", { class: "note" }, `Done after ${(performance.now() - started).toFixed(0)} ms`));
    } catch (error) {
      this.#answer.append(error.name === "AbortError" ? html("p", { class: "note" }, "Stopped") : html("p", { class: "failure" }, error.message));
    }
    this.#running = null;
    this.#button.textContent = "Send";
  }

  async #showEvents(response, labels) {
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let unread = "";
    for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
      const events = (unread + chunk.value).split("\n\n");
      unread = events.pop();
      for (const event of events.slice(-SHOWN_ANSWERS)) {
        const data = event.slice(event.indexOf("data: ") + 6);
        if (event.startsWith("event: error")) throw new Error(JSON.parse(data).error);
        this.#answer.append(...answer(data, labels));
      }
      while (this.#answer.children.length > SHOWN_ANSWERS) this.#answer.firstChild.remove();
    }
  }
}

function answer(text, labels) {
  return parseExactly(text).outputs.map(({ name, datatype, shape, data }) => {
    const shown = data.slice(0, SHOWN_VALUES).map((value) => value.exactly ?? JSON.stringify(value));
    const areScores = datatype.includes("F") && data.length > 1 && data.length === labels.length;
    const best = areScores && data.map((score, index) => [labels[index], score]).sort((a, b) => b[1] - a[1]).slice(0, SHOWN_CLASSES);
    return html("div", {},
      html("p", {}, name, " ", html("small", {}, `${datatype} (${shape})`)),
      best ? table(null, best.map(([label, score]) => [label, score.exactly ?? score.toPrecision(4)]))
        : html("pre", {}, shown.join(", "), data.length > SHOWN_VALUES && `, … ${data.length - SHOWN_VALUES} more`));
  });
}
