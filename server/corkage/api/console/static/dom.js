// Builds elements. Strings become text nodes, so a name or a message is never read as markup.

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else node.setAttribute(name, value);
  }
  node.append(...children.flat().filter((child) => child !== null && child !== undefined && child !== false));
  return node;
}

export const html = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const section = (title, ...children) => html("section", {}, html("h3", {}, title), ...children);

export function table(headers, rows) {
  const row = (tag, cells) => html("tr", {}, cells.map((cell) => html(tag, {}, String(cell))));
  return html("table", {}, headers && row("th", headers), rows.map((cells) => row("td", cells)));
}
