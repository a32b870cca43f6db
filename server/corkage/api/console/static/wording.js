// How numbers, states and models are written on every page.

import { html } from "./dom.js";

const STATE_NAMES = { asleep: "on demand" };

export const rounded = (value) => value.toLocaleString("en", { maximumSignificantDigits: 3 });
export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
export const percent = (share) => share.toLocaleString("en", { style: "percent", maximumFractionDigits: 2 });
export const milliseconds = (value) => (value === null ? "–" : `${rounded(value)} ms`);

export const addressOf = (name) => `#${new URLSearchParams({ model: name })}`;
export const linkTo = (name) => html("a", { href: addressOf(name), "data-key": name }, name);

export function stateBadge(state, isStale) {
  const name = STATE_NAMES[state] ?? state;
  return html("span", { class: `state ${isStale ? "unknown" : state}` }, isStale ? `${name} (stale)` : name);
}
