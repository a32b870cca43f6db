// The form for each task.

import { chatForm } from "./chat.js";
import { field, html, table } from "./dom.js";
import { linesOf } from "./fields.js";
import { fileChooser } from "./file_chooser.js";
import { entitiesForm, imageClassesForm, objectsForm, textClassesForm } from "./labelling_forms.js";
import { saveButton, toolbar } from "./sharing.js";
import { numberIn, taskRequest } from "./task_requests.js";
import { drawOutput, drawPicture } from "./tensor_view.js";
import { counted } from "./wording.js";

const FORMS = {
  embeddings: embeddingsForm,
  rerank: rerankForm,
  text_classification: textClassesForm,
  token_classification: entitiesForm,
  image_classification: imageClassesForm,
  object_detection: objectsForm,
  text_generation: chatForm,
  speech2text: transcriptionForm,
  text2speech: speechForm,
  image_generation: imageForm,
};
const textArea = (text) => html("textarea", { rows: 3 }, text);
const choice = (none, values) => html("select", {}, html("option", { value: "" }, none), values.map((value) => html("option", {}, value)));
const textsIn = (area) => linesOf(area).filter((line) => line.trim());

export const taskForm = (task) => FORMS[task.name](task);

function embeddingsForm() {
  const texts = textArea("The wine is red.\nThis is a red wine.\nThe train is late.");
  const dot = (a, b) => a.reduce((sum, value, index) => sum + value * b[index], 0);
  const cosine = (a, b) => dot(a, b) / Math.sqrt(dot(a, a) * dot(b, b));
  return {
    element: field("Texts", "one on each line", texts),
    request(target) {
      const input = textsIn(texts);
      return { ...taskRequest(target, "embeddings", { input }, (given) => `print(client.embeddings.create(${given}).data)`), sent: input };
    },
    async show(response, answer, outcome, sent) {
      const { data, usage } = await response.json();
      const vectors = data.map(({ embedding }) => embedding);
      outcome.remark = `It read ${counted(usage.total_tokens, "token")}.`;
      if (vectors.length > 1) answer.append(table(["Text", "Cosine with the first"], vectors.map((vector, index) => [sent[index], cosine(vectors[0], vector).toFixed(4)])));
      answer.append(drawOutput({ name: "embeddings", datatype: "FP32", shape: [vectors.length, vectors[0].length], values: vectors.flat(), textOf: String }));
    },
  };
}

function rerankForm() {
  const [query, documents] = [html("input", { value: "Which wine is red?" }), textArea("Riesling is white.\nMerlot is red.")];
  return {
    element: html("div", {}, field("Query", "", query), field("Documents", "one on each line", documents)),
    request: (target) => taskRequest(target, "rerank", { query: query.value, documents: textsIn(documents), return_documents: true },
      (given) => `print(client.post("/rerank", body=dict(${given}), cast_to=object))`),
    async show(response, answer) {
      const { results } = await response.json();
      answer.append(toolbar("The best comes first.", () => JSON.stringify(results), "results.json"),
        table(["Document", "Score"], results.map((each) => [each.document.text, each.relevance_score])));
    },
  };
}

function transcriptionForm({ languages }) {
  const recording = fileChooser("Recording", "drop a WAV, MP3, FLAC, Ogg, M4A or WebM file here", "audio/*,.webm");
  const [language, translates] = [choice("detect it", languages ?? []), html("input", { type: "checkbox" })];
  return {
    element: html("div", {}, recording.element, field("Language", "", language), html("label", {}, translates, " Translate it into English")),
    request(target, { isSample }) {
      const [file] = recording.files(isSample && "speech.mp3");
      if (!file) throw new Error("Choose a recording.");
      const kind = translates.checked ? "translations" : "transcriptions";
      // OpenAI's own route for translations has no language.
      return taskRequest(target, `audio/${kind}`, { file, language: (!translates.checked && language.value) || undefined },
        (given) => `print(client.audio.${kind}.create(${given}).text)`);
    },
    async show(response, answer) {
      const { text } = await response.json();
      answer.append(toolbar("Transcript", () => text, "transcript.txt"), html("pre", {}, text));
    },
  };
}

function speechForm({ voices }) {
  const [text, voice] = [textArea("The wine is red."), voices.length > 0 && html("select", {}, voices.map((name) => html("option", {}, name)))];
  return {
    element: html("div", {}, field("Text", "", text), voice && field("Voice", "", voice)),
    // OpenAI's client insists on a voice, and a model that has none takes any name.
    request: (target) => taskRequest(target, "audio/speech", { input: text.value, voice: voice ? voice.value : "default" },
      (given) => `client.audio.speech.create(${given}).write_to_file("speech.mp3")`, "speech.mp3"),
    async show(response, answer) {
      const speech = await response.blob();
      answer.append(html("audio", { controls: "", src: URL.createObjectURL(speech) }), saveButton(() => speech, "speech.mp3"));
    },
  };
}

function imageForm() {
  const [prompt, size] = [textArea("a glass of red wine"), html("input", { placeholder: "the model's own" })];
  const steps = html("input", { type: "number", min: 1, placeholder: "the model's own" });
  return {
    element: html("div", {}, field("Prompt", "", prompt), html("div", { class: "pair" }, field("Size", "such as 512x512", size), field("Steps", "", steps))),
    request: (target) => taskRequest(target, "images/generations", { prompt: prompt.value, size: size.value || undefined, num_inference_steps: numberIn(steps) },
      (given) => `print(client.post("/images/generations", body=dict(${given}), cast_to=object))`),
    async show(response, answer) {
      const { data } = await response.json();
      answer.append(...data.map((image, index) => drawPicture(Uint8Array.from(atob(image.b64_json), (letter) => letter.charCodeAt(0)), `image-${index}`)));
    },
  };
}
