// A request to one of the OpenAI-style routes, with its snippets.

import { asJson } from "./exact_json.js";
import { curlWithForm, curlWithJson, openAiProgram } from "./snippets.js";

// Fields that are undefined are left out, and a file among them makes the body a form.
export function taskRequest({ name, version }, route, given, statement, savedAs) {
  const [path, fields] = [`v1/${route}`, { model: version ? `${name}:${version}` : name, ...given }];
  const entries = Object.entries(fields).filter(([, value]) => value !== undefined);
  const isForm = entries.some(([, value]) => value instanceof File);
  function form() {
    const body = new FormData();
    for (const [key, value] of entries) body.append(key, value);
    return body;
  }
  return {
    path,
    options: () => ({ body: isForm ? form() : asJson(fields) }),
    curl: () => (isForm ? curlWithForm(path, entries) : curlWithJson(path, fields, savedAs)),
    python: () => openAiProgram(fields, statement),
  };
}

// An empty field leaves the value to the model.
export const numberIn = (input) => (input.value === "" ? undefined : input.valueAsNumber);
