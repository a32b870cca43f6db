// Asks for the API key. It is kept for this tab only.

import { html, section } from "./dom.js";

export const storedKey = () => sessionStorage.getItem("key");

export function keyForm(entered) {
  const field = html("input", { type: "password", required: "", autocomplete: "off", pattern: "[ -~]+" });
  const submit = (event) => {
    event.preventDefault();
    sessionStorage.setItem("key", field.value.trim());
    entered();
  };
  return section("This server needs its API key",
    storedKey() && html("p", { class: "failure" }, "That key was refused."),
    html("form", { submit }, html("label", {}, "API key ", field), html("button", {}, "Continue")));
}
