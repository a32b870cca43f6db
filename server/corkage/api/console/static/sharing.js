// Buttons that copy or save what is shown. They make the content only when they are pressed.

import { html, quietButton } from "./dom.js";

const CONFIRMATION_MILLISECONDS = 1500;
const DOWNLOAD_MILLISECONDS = 60_000;

export function copyButton(text, description) {
  const button = quietButton("Copy", () => {
    const supply = (event) => {
      event.clipboardData.setData("text/plain", text());
      event.preventDefault();
    };
    // Browsers offer navigator.clipboard only over HTTPS or on localhost, and most servers are reached otherwise.
    document.addEventListener("copy", supply);
    button.textContent = document.execCommand("copy") ? "Copied" : "The browser refused";
    document.removeEventListener("copy", supply);
    setTimeout(() => (button.textContent = "Copy"), CONFIRMATION_MILLISECONDS);
  });
  button.ariaLabel = description;
  return button;
}

export function saveButton(content, fileName) {
  const button = quietButton("Save", () => {
    const href = URL.createObjectURL(new Blob([content()], { type: "application/octet-stream" }));
    html("a", { href, download: fileName }).click();
    setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_MILLISECONDS);
  });
  button.ariaLabel = `Save ${fileName}`;
  return button;
}

export const toolbar = (title, text, fileName) =>
  html("div", { class: "toolbar" }, html("p", {}, title), copyButton(text, `Copy ${fileName}`), saveButton(text, fileName));
