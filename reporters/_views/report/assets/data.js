// Unpacks what packing.py wrote, and makes elements and text of it.

const ARRAY_TYPES = { i4: Int32Array, f4: Float32Array, f8: Float64Array };
const unpacked = new Map();

const base64Of = (id) => document.getElementById(id).textContent;

function decodeArray(bytes, [kind, first, offset, length]) {
  const stored = new ARRAY_TYPES[kind](length);
  const size = stored.BYTES_PER_ELEMENT;
  const target = new Uint8Array(stored.buffer);
  for (let byte = 0; byte < size; byte++) {
    for (let i = 0; i < length; i++) target[i * size + byte] = bytes[offset + byte * length + i];
  }
  const values = new Float64Array(stored);
  if (kind === "i4") for (let i = 0, sum = first; i < length; i++) values[i] = sum += stored[i];
  return values;
}

async function unpack(id) {
  const text = atob(base64Of(id));
  const compressed = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) compressed[i] = text.charCodeAt(i);
  const stream = new Response(compressed).body.pipeThrough(new DecompressionStream("deflate"));
  const buffer = await new Response(stream).arrayBuffer();
  const size = new DataView(buffer).getUint32(0, true);
  const arrays = new Uint8Array(buffer, 4 + size);
  const json = new TextDecoder().decode(new Uint8Array(buffer, 4, size));
  return JSON.parse(json, (key, value) => (value?.$array ? decodeArray(arrays, value.$array) : value));
}

function chunk(id) {
  if (!unpacked.has(id)) unpacked.set(id, unpack(id));
  return unpacked.get(id);
}

// Strings among the children become text nodes, which is how all of a run's text reaches the page.
function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function swatch(color) {
  const made = element("span", { className: "swatch" });
  made.style.background = color;
  return made;
}

// Plotly reads tags and entities in a label.
function asLabel(text, width = Infinity) {
  const letters = [...text];
  const half = Math.floor(width / 2);
  const short = letters.length > width ? [...letters.slice(0, half), "…", ...letters.slice(1 - half)].join("") : text;
  return short.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

function numberText(value, digits = 6) {
  if (!Number.isFinite(value)) return "not finite";
  if (Number.isInteger(value) && Math.abs(value) < 1e15) return value.toLocaleString("en-US");
  const rounded = Number(value.toPrecision(digits));
  return Math.abs(rounded) < 1e-4 || Math.abs(rounded) >= 1e7 ? rounded.toExponential() : String(rounded);
}

const counted = (count, noun) => `${numberText(count)} ${noun}${count === 1 ? "" : "s"}`;

// Returns up to `most` items, spread from the first to the last.
function spread(items, most) {
  if (items.length <= most) return items;
  return Array.from({ length: most }, (_, i) => items[Math.round((i * (items.length - 1)) / (most - 1))]);
}
