// Shows the answers of a stream. It keeps all of them, and draws the newest.

import { html, quietButton } from "./dom.js";
import { eventsOf } from "./server.js";
import { toolbar } from "./sharing.js";
import { decodeJson, nestedJson } from "./tensors.js";
import { counted } from "./wording.js";

const [FIRST_ANSWERS, FIRST_CHARACTERS] = [200, 500];
const MOST_KEPT_CHARACTERS = 200_000_000;
// Someone who has scrolled back further than this is reading, and the list holds still.
const FOLLOWING_PIXELS = 30;

export async function showStream(response, answer, outcome) {
  const view = new StreamView();
  answer.append(view.element);
  let characters = 0;
  for await (const event of eventsOf(response)) {
    const { model_version: version, parameters, outputs } = summaryOf(event);
    outcome.version = version;
    if (outputs.length) view.add(event);
    if (parameters?.triton_final_response) return;
    characters += event.length;
    if (characters > MOST_KEPT_CHARACTERS) throw new Error("The console has stopped the stream, since it keeps at most 200 MB of answers.");
  }
}

// The numbers do not matter here, and JSON.parse is far quicker than reading them exactly.
const summaryOf = (event) => JSON.parse(event.replace(/NaN|Infinity/g, "0"));

const asRecord = (event) => `{${decodeJson(event).outputs.map((output) => `${JSON.stringify(output.name)}: ${nestedJson(output)}`).join(", ")}}`;

class StreamView {
  #events = [];
  #shownCount = FIRST_ANSWERS;
  // The list holds the answers from `#first` to just before `#end`.
  #first = 0;
  #end = 0;
  #isDrawDue = false;
  #count = html("span", {}, "No answers");
  #list = html("ol");
  #earlier = quietButton("", () => this.#showEarlier());
  #box = html("div", { class: "feed", tabindex: 0, scroll: () => this.#drawSoon() }, html("div", {}, this.#earlier, this.#list));
  element = html("div", {}, toolbar(this.#count, () => this.#events.map((event) => `${asRecord(event)}\n`).join(""), "answers.jsonl"), this.#box);

  constructor() {
    this.#drawEarlier();
  }

  add(event) {
    this.#events.push(event);
    this.#drawSoon();
  }

  #drawSoon() {
    if (this.#isDrawDue) return;
    this.#isDrawDue = true;
    requestAnimationFrame(() => {
      this.#isDrawDue = false;
      this.#draw();
    });
  }

  #draw() {
    const count = this.#events.length;
    this.#count.textContent = counted(count, "answer");
    // The box is laid out from its bottom, where `scrollTop` is 0, and so stays there by itself.
    if (this.#box.scrollTop < -FOLLOWING_PIXELS) return;
    const first = Math.max(this.#first, count - this.#shownCount);
    for (const old of [...this.#list.children].slice(0, first - this.#first)) old.remove();
    this.#list.append(this.#lines(Math.max(first, this.#end), count));
    [this.#first, this.#end] = [first, count];
    this.#drawEarlier();
  }

  #showEarlier() {
    const first = Math.max(0, this.#first - 9 * this.#shownCount);
    this.#shownCount *= 10;
    this.#list.prepend(this.#lines(first, this.#first));
    this.#first = first;
    this.#drawEarlier();
  }

  #drawEarlier() {
    this.#earlier.hidden = !this.#first;
    this.#earlier.textContent = `Show earlier answers (${this.#first.toLocaleString("en")} more)`;
  }

  #lines(start, end) {
    const lines = new DocumentFragment();
    for (let index = start; index < end; index++) {
      const text = asRecord(this.#events[index]);
      const line = html("li", { "data-number": index + 1 }, text.slice(0, FIRST_CHARACTERS));
      if (text.length > FIRST_CHARACTERS) line.append("… ", quietButton("Show all", () => line.replaceChildren(text)));
      lines.append(line);
    }
    return lines;
  }
}
