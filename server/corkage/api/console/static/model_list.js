// The list of models, with its filter. Tab stops in it once, and the arrow keys move within it.

import { html, note, patch } from "./dom.js";
import { addressOf, counted, stateBadge } from "./wording.js";

// The style sheet puts the list above the page at this width, where it has to fold away.
const isNarrow = matchMedia("(max-width: 44rem)");
const URGENCY = { failed: 2, warning: 1 };
const byName = new Intl.Collator("en", { numeric: true }).compare;

export class ModelList {
  #summary = html("summary");
  #filter = html("input", { type: "search", placeholder: "Filter by name or state", "aria-label": "Filter", input: () => this.#drawLinks() });
  #links = html("div", { id: "models" });
  #overviewLink = html("a", { href: "#" }, "Overview");
  #fold = html("details", { keydown: (event) => this.#move(event), click: (event) => this.#follow(event) }, this.#summary, this.#filter, this.#links);
  #shown = { models: [], chosen: null, isStale: false };

  constructor(element) {
    this.element = element;
    element.append(this.#overviewLink, this.#fold);
    this.#fold.open = !isNarrow.matches;
    isNarrow.addEventListener("change", () => (this.#fold.open = !isNarrow.matches));
  }

  draw(models, chosen, isStale) {
    const count = (state) => models.filter((model) => model.state === state).length;
    const alarm = (state, words) => count(state) > 0 && [", ", html("span", { class: state }, `${count(state)} ${words}`)];
    patch(this.#summary, counted(models.length, "model"), alarm("failed", "failed"), alarm("warning", "with a warning"));
    this.#overviewLink.ariaCurrent = chosen === null ? "page" : null;
    const sorted = models.toSorted((a, b) => (URGENCY[b.state] ?? 0) - (URGENCY[a.state] ?? 0) || byName(a.name, b.name));
    const isNewChoice = chosen !== this.#shown.chosen;
    this.#shown = { models: sorted, chosen, isStale };
    this.#drawLinks();
    if (isNewChoice) this.#links.querySelector("[aria-current]")?.scrollIntoView({ block: "nearest" });
  }

  keepsFocus() {
    return this.#fold.open && this.element.contains(document.activeElement);
  }

  #drawLinks() {
    const { models, chosen, isStale } = this.#shown;
    const words = this.#filter.value.toLowerCase().split(/\s+/);
    const fits = ({ name, state }) => words.every((word) => `${name} ${stateBadge(state).textContent}`.toLowerCase().includes(word));
    const names = new Set(models.filter(fits).map(({ name }) => name));
    const focused = this.#links.contains(document.activeElement) && document.activeElement.dataset.key;
    const tabStop = [focused, chosen, ...names].find((name) => names.has(name));
    const link = ({ name, state }) => html("a",
      { href: addressOf(name), "data-key": name, tabindex: name === tabStop ? 0 : -1, "aria-current": name === chosen && "page" },
      html("span", {}, name), stateBadge(state, isStale));
    patch(this.#links, models.filter(({ name }) => names.has(name)).map(link), models.length > 0 && !names.size && note("No model fits the filter."));
  }

  #follow(event) {
    if (event.target.closest("a") && isNarrow.matches) this.#fold.open = false;
  }

  #move(event) {
    const stops = [this.#filter, ...this.#links.querySelectorAll("a")];
    const place = stops.indexOf(event.target);
    if (place < 0) return;
    const moves = place ? { ArrowUp: place - 1, ArrowDown: place + 1, Home: 1, End: stops.length - 1 } : { ArrowDown: 1, Enter: 1 };
    const next = stops[moves[event.key]];
    if (!next) return;
    event.preventDefault();
    next.focus();
    if (event.key === "Enter") next.click();
    this.#drawLinks();
  }
}
