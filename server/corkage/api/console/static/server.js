// Calls to the server. Paths are relative, so the console also works below a proxy's prefix.

const POLL_TIMEOUT_MILLISECONDS = 5000;

// The key is kept for this tab only.
export const apiKey = {
  get: () => sessionStorage.getItem("key"),
  set: (key) => sessionStorage.setItem("key", key),
  forget: () => sessionStorage.removeItem("key"),
};

// A target is a model's name, and a version or a label. An empty version leaves the choice to the server.
export const modelPath = ({ name, version }) =>
  `v2/models/${encodeURIComponent(name)}${version && `/versions/${encodeURIComponent(version)}`}`;

export async function call(path, options = {}) {
  const key = apiKey.get();
  const response = await fetch(path, { ...options, headers: { ...options.headers, ...(key && { Authorization: `Bearer ${key}` }) } });
  if (response.ok) return response;
  if (response.status === 401 && key === apiKey.get()) dispatchEvent(new Event("keyrefused"));
  throw Object.assign(new Error(messageIn(await response.text(), response.status)), { status: response.status });
}

function messageIn(text, status) {
  try {
    const { error } = JSON.parse(text);
    return error.message ?? error;
  } catch {
    // It is not the server's own error, but perhaps a proxy's page.
    return `HTTP ${status} ${text.slice(0, 300)}`;
  }
}

export const get = async (path) => (await call(path, { signal: AbortSignal.timeout(POLL_TIMEOUT_MILLISECONDS) })).json();

// This yields the data of each server-sent event, and throws the error that a stream ends with.
export async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const events = (unread + chunk.value).split("\n\n");
    unread = events.pop();
    for (const event of events) {
      const data = event.slice(event.indexOf("data: ") + "data: ".length);
      if (data.startsWith('{"error":')) throw new Error(messageIn(data));
      yield data;
    }
  }
  // A reader stops at the event that marks the end, so it gets here only if there was none.
  throw new Error("The stream broke off before its end.");
}
