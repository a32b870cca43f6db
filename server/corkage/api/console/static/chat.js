// A conversation with a language model. A model without a chat template continues each text instead.

import { field, html, note, quietButton } from "./dom.js";
import { fileChooser } from "./file_chooser.js";
import { eventsOf } from "./server.js";
import { toolbar } from "./sharing.js";
import { numberIn, taskRequest } from "./task_requests.js";
import { counted, milliseconds } from "./wording.js";

const DEFAULT_MAX_TOKENS = 512;

export function chatForm({ chat: canChat, takes_images: takesImages }) {
  let history = [];
  let imageUrls = [];
  const message = html("textarea", { rows: 2, keydown: sendOnEnter }, canChat ? "Name a red wine." : "Red wine");
  const system = html("textarea", { rows: 2 });
  const maxTokens = html("input", { type: "number", min: 1, value: DEFAULT_MAX_TOKENS });
  const temperature = html("input", { type: "number", min: 0, max: 2, step: "any", placeholder: "the model's own" });
  const images = fileChooser("Images", "drop images here", "image/*", { takesSeveral: true });
  const turns = html("div", { class: "turns" });
  const bar = toolbar("", () => JSON.stringify(history, null, 1), "chat.json");
  bar.append(quietButton("New chat", () => {
    history = [];
    turns.replaceChildren();
  }));
  images.element.addEventListener("input", async () => {
    imageUrls = await Promise.all(images.files().map(asDataUrl));
    message.dispatchEvent(new Event("input", { bubbles: true }));
  });

  function request(target) {
    if (!message.value.trim()) throw new Error("Type a message.");
    if (imageUrls.length !== images.files().length) throw new Error("The images are still being read.");
    const parts = [{ type: "text", text: message.value }, ...imageUrls.map((url) => ({ type: "image_url", image_url: { url } }))];
    const question = { role: "user", content: imageUrls.length ? parts : message.value };
    const messages = [...(system.value.trim() ? [{ role: "system", content: system.value }] : []), ...history, question];
    const fields = {
      ...(canChat ? { messages } : { prompt: message.value }),
      max_tokens: numberIn(maxTokens), temperature: numberIn(temperature), stream: true, stream_options: { include_usage: true },
    };
    const [method, piece] = canChat ? ["chat.completions", "delta.content"] : ["completions", "text"];
    const statement = (given) => `for chunk in client.${method}.create(${given}):\n    for choice in chunk.choices:\n        print(choice.${piece} or "", end="")`;
    const sent = { question, text: message.value, imageCount: imageUrls.length, at: performance.now() };
    return { ...taskRequest(target, canChat ? "chat/completions" : "completions", fields, statement), sent };
  }

  // A message joins the history only once the server has taken it, so one that is refused stays in its field.
  async function show(response, _, outcome, sent) {
    const [reply, text, reasoning] = [{ role: "assistant", content: "" }, new Text(), new Text()];
    const thoughts = html("details", { hidden: "" }, html("summary", {}, "Reasoning"), reasoning);
    const turn = html("div", { class: "assistant" }, thoughts, text);
    history.push(sent.question, reply);
    turns.append(html("div", { class: "user" }, sent.text, sent.imageCount > 0 && note(`With ${counted(sent.imageCount, "image")}`)), turn);
    if (message.value === sent.text) message.value = "";
    images.clear();
    imageUrls = [];
    const firstToken = milliseconds(performance.now() - sent.at);
    for await (const event of eventsOf(response)) {
      if (!history.includes(reply)) throw new DOMException("A new chat has begun.", "AbortError");
      if (event === "[DONE]") return;
      const { choices: [choice], usage } = JSON.parse(event);
      text.appendData(choice?.delta?.content ?? choice?.text ?? "");
      reasoning.appendData(choice?.delta?.reasoning ?? "");
      [reply.content, thoughts.hidden] = [text.data, !reasoning.length];
      if (choice?.finish_reason === "length") turn.append(note("The limit on tokens cut this answer short."));
      if (usage) outcome.remark = `It wrote ${counted(usage.completion_tokens, "token")}, the first after ${firstToken}.`;
    }
  }

  const settings = html("details", {}, html("summary", {}, "Settings"), canChat && field("System message", "", system),
    html("div", { class: "pair" }, field("Most tokens", "", maxTokens), field("Temperature", "", temperature)));
  return {
    element: html("div", { class: "chat" }, field(canChat ? "Message" : "Text to continue", "Enter sends it, and Shift+Enter starts a new line", message), takesImages && images.element, settings),
    answer: html("div", {}, bar, html("div", { class: "feed", tabindex: 0 }, turns)),
    request,
    show,
  };
}

function sendOnEnter(event) {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  event.target.form.requestSubmit();
}

const asDataUrl = (file) => new Promise((resolve, reject) => {
  Object.assign(new FileReader(), { onload: ({ target }) => resolve(target.result), onerror: reject }).readAsDataURL(file);
});
