// Calls to the server. Paths are relative, so the console also works below a proxy's prefix.

import { storedKey } from "./key_form.js";

export const modelPath = (name) => `v2/models/${encodeURIComponent(name)}`;

export async function call(path, options = {}) {
  const key = storedKey() && { Authorization: `Bearer ${storedKey()}` };
  const response = await fetch(path, { ...options, headers: { ...options.headers, ...key } });
  if (response.ok) return response;
  const text = await response.text();
  let message = `HTTP ${response.status} ${text.slice(0, 300)}`;
  try {
    message = JSON.parse(text).error ?? message;
  } catch {
    // A proxy's page.
  }
  throw Object.assign(new Error(message), { status: response.status });
}

export const get = async (path) => (await call(path, { signal: AbortSignal.timeout(10_000) })).json();
