// A message's body as formatted JSON, text or hex.

import { h } from "./dom.js";
import { plain } from "./format.js";

/** @typedef {"JSON" | "Text" | "Hex"} Form */

const MAX_HEX_BYTES = 64 << 10;
const MAX_COLOURED_TOKENS = 20000;
const MAX_INDENT = 32;

/** @param {string} base64 */
export function decode(base64) {
  const bytes = Uint8Array.from(atob(base64), (it) => it.charCodeAt(0));
  const text = new TextDecoder("utf-8", { ignoreBOM: true }).decode(bytes);
  const again = new TextEncoder().encode(text);
  const isText = again.length === bytes.length && again.every((byte, index) => byte === bytes[index]);
  /** @type {Form[]} The best comes first. */
  const forms = !isText ? ["Hex", "Text"] : jsonProblem(text) ? ["Text", "Hex"] : ["JSON", "Text", "Hex"];
  return { bytes, text, isText, forms };
}

/** @param {string} text */
export function jsonProblem(text) {
  try {
    JSON.parse(text);
    return null;
  } catch (error) {
    return /** @type {Error} */ (error).message;
  }
}

/**
 * @param {{ bytes: Uint8Array, text: string }} body
 * @param {Form} form
 */
export const bodyIn = ({ bytes, text }, form) => (form === "JSON" ? formatted(text) : form === "Hex" ? hex(bytes) : plain(text));

/**
 * By its tokens, since parsing would round large numbers and drop repeated keys.
 * @param {string} json
 */
function formatted(json) {
  const tokens = json.match(/"(?:[^"\\]|\\.)*"|\{\s*\}|\[\s*\]|[{}[\],:]|[^\s{}[\],:"]+/g) ?? [];
  let depth = 0;
  const line = (/** @type {number} */ change) => `\n${"  ".repeat(Math.min(MAX_INDENT, (depth += change)))}`;
  const parts = tokens.map((token, index) => {
    if (token === "{" || token === "[") return token + line(1);
    if (token === "}" || token === "]") return line(-1) + token;
    if (token === "," || token === ":") return token + (token === "," ? line(0) : " ");
    const kind = tokens[index + 1] === ":" ? "key" : token.startsWith('"') ? "string" : "literal";
    return tokens.length > MAX_COLOURED_TOKENS ? plain(token) : h(`span.${kind}`, {}, plain(token));
  });
  return tokens.length > MAX_COLOURED_TOKENS ? parts.join("") : parts;
}

/** @param {Uint8Array} bytes */
function hex(bytes) {
  const lines = [];
  for (let offset = 0; offset < Math.min(bytes.length, MAX_HEX_BYTES); offset += 16) {
    const row = [...bytes.subarray(offset, offset + 16)];
    const digits = row.map((byte) => byte.toString(16).padStart(2, "0")).join(" ");
    const letters = row.map((byte) => (byte >= 32 && byte < 127 ? String.fromCharCode(byte) : ".")).join("");
    lines.push(`${offset.toString(16).padStart(6, "0")}  ${digits.padEnd(47)}  ${letters}`);
  }
  return lines.join("\n") + (bytes.length > MAX_HEX_BYTES ? "\n…" : "");
}
