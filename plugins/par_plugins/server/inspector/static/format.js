// Values as people read them.

const NUMBER = new Intl.NumberFormat();
const CLOCK = new Intl.DateTimeFormat(undefined, { timeStyle: "short" });
const DAY = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });
const INVISIBLE = /[\u200b\u200e\u200f\u202a-\u202e\u2066-\u2069]/g;

export const count = (n, noun) => `${NUMBER.format(n)} ${noun}${n === 1 ? "" : "s"}`;

export const total = (usage) => (usage?.input_tokens ?? 0) + (usage?.output_tokens ?? 0);

export function tokens(usage) {
  if (!total(usage)) return "";
  const cached = usage.cache_read_tokens ? ` (${NUMBER.format(usage.cache_read_tokens)} cached)` : "";
  return `${NUMBER.format(usage.input_tokens ?? 0)} in${cached}, ${NUMBER.format(usage.output_tokens ?? 0)} out`;
}

export function duration(ms) {
  if (ms == null) return "";
  if (ms < 1000) return `${Math.round(ms)} ms`;
  if (ms < 120_000) return `${(ms / 1000).toFixed(1)} s`;
  return ms < 7_200_000 ? `${Math.round(ms / 60_000)} min` : `${(ms / 3_600_000).toFixed(1)} h`;
}

export const when = (ms) => (new Date(ms).toDateString() === new Date().toDateString() ? CLOCK : DAY).format(ms);

export const joined = (...parts) => parts.filter(Boolean).join(" · ");

/** JSON with its direction marks spelled out, since they could make arguments read as other than they are. */
export function json(value, indent = 2) {
  const escape = (mark) => `\\u${mark.charCodeAt(0).toString(16)}`;
  return JSON.stringify(value ?? null, null, indent).replace(INVISIBLE, escape);
}

/** JSON.parse that keeps the digits of an integer too large for a double, where the browser can. */
export function parse(text) {
  if (!JSON.rawJSON || !/\d{16}/.test(text)) return JSON.parse(text);
  return JSON.parse(text, (key, value, { source }) =>
    typeof value === "number" && Math.abs(value) > Number.MAX_SAFE_INTEGER ? JSON.rawJSON(source) : value,
  );
}
