// JSON as the server has it, with NaN and the infinities. A number stays as it was written, so no digit is lost.

const STRING_OR_NUMBER = /"[^"\\]*(?:\\.[^"\\]*)*"|(-?(?:Infinity|NaN|\d[\d.eE+-]*))/g;
const PYTHON_WORDS = { true: "True", false: "False", null: "None", NaN: 'float("nan")', Infinity: 'float("inf")', "-Infinity": '-float("inf")' };

class Numeral {
  constructor(text) {
    this.text = text;
  }

  toString() {
    return this.text;
  }
}

export function parseExactly(text) {
  // This first pass changes no length, so that an error gives the right position.
  JSON.parse(text.replace(STRING_OR_NUMBER, (token, number) => (/[IN]/.test(number ?? "") ? "1".repeat(token.length) : token)));
  const marked = text.replace(STRING_OR_NUMBER, (token, number) => (number ? `{"\\u0000":"${number}"}` : token));
  return JSON.parse(marked, (_, value) => (value?.["\0"] ? new Numeral(value["\0"]) : value));
}

function literal(value, words) {
  if (Array.isArray(value)) return `[${value.map((each) => literal(each, words)).join(", ")}]`;
  if (typeof value === "string") return JSON.stringify(value);
  if (typeof value !== "object" || value === null || value instanceof Numeral) return words[value] ?? String(value);
  const entries = Object.entries(value).filter(([, each]) => each !== undefined);
  return `{${entries.map(([key, each]) => `${JSON.stringify(key)}: ${literal(each, words)}`).join(", ")}}`;
}

export const asJson = (value) => literal(value, {});
export const asPython = (value) => literal(value, PYTHON_WORDS);
