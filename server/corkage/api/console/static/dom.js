// Builds and updates elements. Strings become text nodes, so a name or a message is never read as markup.

const isPresent = (value) => value !== null && value !== undefined && value !== false;
const asNodes = (children) => children.flat(Infinity).filter(isPresent).map((child) => (child instanceof Node ? child : new Text(child)));

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (isPresent(value)) node.setAttribute(name, value);
  }
  for (const child of asNodes(children)) node.append(child);
  return node;
}

export const html = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const section = (title, ...children) => html("section", { "data-key": title }, html("h3", {}, title), children);
export const note = (...children) => html("p", { class: "note" }, children);
export const failure = (...children) => html("p", { class: "failure" }, children);
export const warning = (...children) => html("p", { class: "caution" }, children);
export const quietButton = (text, click) => html("button", { type: "button", class: "quiet", click }, text);
export const field = (title, hint, control) => html("label", {}, title, " ", html("small", {}, hint), control);

// The first cell of each row names it.
export function table(headers, rows) {
  function row([title, ...cells]) {
    const name = html("th", { scope: "row" }, title);
    return html("tr", { "data-key": name.textContent }, name, cells.map((cell) => html("td", {}, cell)));
  }
  const head = headers && html("tr", {}, headers.map((title) => html("th", { scope: "col" }, title)));
  return html("div", { class: "scrolls" }, html("table", {}, head, rows.map(row)));
}

// This gives an element new children, but changes those that it has wherever it can. The keyboard's focus, selected text
// and open lists therefore outlive a poll. A child that is kept also keeps its old listeners.
export function patch(parent, ...children) {
  const focused = document.activeElement;
  const spare = Map.groupBy(parent.childNodes, kindOf);
  const nodes = asNodes(children).map((wanted) => updated(spare.get(kindOf(wanted))?.shift(), wanted));
  for (const unused of [...spare.values()].flat()) unused.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
  // An element loses the focus when it is moved.
  if (focused !== document.activeElement) focused?.focus({ preventScroll: true });
}

const kindOf = (node) => `${node.nodeName} ${node.getAttribute?.("data-key")}`;

function updated(old, wanted) {
  if (!old || old.isEqualNode(wanted)) return old ?? wanted;
  if (old instanceof Text) return Object.assign(old, { data: wanted.data });
  for (const name of old.getAttributeNames()) {
    if (name !== "open" && !wanted.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) old.setAttribute(name, value);
  patch(old, [...wanted.childNodes]);
  return old;
}
