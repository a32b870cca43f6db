// Asks for the API key.

import { failure, html, section } from "./dom.js";
import { apiKey } from "./server.js";

export function keyForm(entered) {
  const input = html("input", { type: "password", required: "", autocomplete: "off", pattern: "[ -~]+" });
  function submit(event) {
    event.preventDefault();
    apiKey.set(input.value.trim());
    entered();
  }
  return section("This server needs its API key",
    apiKey.get() !== null && failure("That key was refused."),
    html("form", { submit }, html("label", {}, "API key ", input), html("button", {}, "Continue")));
}
