// A field that files can be chosen in or dropped on, with a preview of each picture or recording.

import { field, html } from "./dom.js";

export function fileChooser(title, hint, accept, { takesSeveral = false } = {}) {
  const previews = html("div", { class: "previews" });
  const preview = (file) => html(accept.startsWith("audio") ? "audio" : "img", { src: URL.createObjectURL(file), alt: file.name, controls: "" });
  function showPreviews() {
    for (const old of previews.children) URL.revokeObjectURL(old.src);
    previews.replaceChildren(...[...input.files].map(preview));
  }
  function drop(event) {
    event.preventDefault();
    const dropped = new DataTransfer();
    for (const file of [...event.dataTransfer.files].slice(0, takesSeveral ? Infinity : 1)) dropped.items.add(file);
    input.files = dropped.files;
    input.dispatchEvent(new Event("input", { bubbles: true }));
  }
  const input = html("input", { type: "file", accept, multiple: takesSeveral && "", input: showPreviews });
  return {
    element: html("div", { class: "drop", dragover: (event) => event.preventDefault(), drop }, field(title, hint, input), previews),
    // Before a file is chosen, a snippet names a stand-in.
    files: (standIn) => (input.files.length || !standIn ? [...input.files] : [new File([], standIn)]),
    clear() {
      input.value = "";
      showPreviews();
    },
  };
}
