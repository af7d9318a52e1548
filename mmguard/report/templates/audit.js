// Draws the audit's pictures, and runs the review of its suspects. mmguard/audit/page.py makes the data.
// Names come from the user's files, so they only ever become text nodes.
"use strict";

const byId = id => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const thousands = number => number.toLocaleString("en");

function svgElement(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

// A shape is [role, name, box]. `textSizes` has, for each role that is named, its share of the width.
function draw(scene, shapes, textSizes = {}) {
  const [left, top, across, down] = scene.window;
  const svg = svgElement("svg", { class: "scene", viewBox: scene.window.join(" "), role: "img" });
  if (scene.image) {
    const [x, y, width, height] = scene.image.box;
    const href = `data:image/jpeg;base64,${scene.image.jpeg}`;
    svg.append(svgElement("image", { x, y, width, height, href, preserveAspectRatio: "none" }));
  }
  for (const [role, name, [x, y, width, height]] of shapes) {
    const box = { x, y, width: Math.max(width, across / 200), height: Math.max(height, across / 200) };
    const parts = [svgElement("title", {}, name), svgElement("rect", { ...box, class: "edge" }), svgElement("rect", box)];
    const size = textSizes[role] * Math.max(across, down);
    if (size) {
      const isOutside = role !== "other" && role !== "false" && y - top > 1.2 * size;
      const place = {
        x: Math.max(left, Math.min(x, left + across - 0.65 * size * name.length)) + size / 5,
        y: isOutside ? y - size / 3 : Math.max(y, top) + size,
      };
      parts.push(svgElement("text", { ...place, "font-size": size, "stroke-width": size / 5 }, name));
    }
    svg.append(svgElement("g", { class: role }, ...parts));
  }
  return svg;
}

data.worst.forEach((scene, index) => {
  const figure = byId("worst-images").children[index], note = document.createElement("small");
  const isCrowded = scene.shapes.filter(([role]) => role !== "found").length > 30;
  note.textContent = scene.note;
  figure.append(draw(scene, scene.shapes, isCrowded ? {} : { missed: 0.027, false: 0.027 }), note);
});

const UNDECIDED = "-", ACCEPTED = "a", REJECTED = "r";
const IN_FILE = { [ACCEPTED]: "accept", [REJECTED]: "reject" };
const VERDICTS = { [ACCEPTED]: "Accepted", [REJECTED]: "Rejected" };
const KINDS = { "wrong-class": "Wrong class", "wrong-box": "Wrong box", "missing-box": "Missing box" };
const FILTERS = ["kind", "category", "split", "state"];
const PAGE = 16;
const STORAGE_KEY = `mmguard-audit-${data.key}`;  // of the suspects, so each audit has its own

const suspects = data.suspects.map((item, index) => ({ ...JSON.parse(item.record), ...item, index }));
let states = suspects.map(() => UNDECIDED);
let current = 0;  // the index of the suspect that is shown, if the filters leave it
let saved = { name: "decisions.json", states: states.join("") };
let listed = [];  // the suspects that the filters leave
const undoable = [];

const say = text => { byId("message").textContent = text; };
const position = () => listed.findIndex(suspect => suspect.index === current);
const classesOf = suspect => [...new Set([suspect.label_category ?? suspect.category, suspect.category])];

function question({ kind, category, label_category }) {
  if (kind === "wrong-class") return `Change “${label_category}” to “${category}”?`;
  return kind === "wrong-box" ? `Correct the box of this “${category}”?` : `Add this “${category}”?`;
}

function ownShapes(suspect) {
  const label = suspect.label_bbox ? [["label", suspect.label_category, suspect.label_bbox]] : [];
  return [label, [["proposal", suspect.category, suspect.bbox]]];
}

// An option's value is JSON, as a name may be empty.
function fillFilter(id, valuesOf, words = {}) {
  const counts = new Map();
  for (const value of suspects.flatMap(valuesOf)) counts.set(value, (counts.get(value) ?? 0) + 1);
  for (const [value, count] of [...counts].sort(([one], [other]) => one.localeCompare(other))) {
    const text = Object.hasOwn(words, value) ? words[value] : value;
    byId(id).add(new Option(`${text} (${thousands(count)})`, JSON.stringify(value)));
  }
}

function passesFilters() {
  const [kind, category, split] = FILTERS.slice(0, 3).map(id => JSON.parse(byId(id).value || "null"));
  const state = byId("state").value;
  return suspect => (kind === null || suspect.kind === kind)
    && (category === null || classesOf(suspect).includes(category))
    && (split === null || suspect.split === split)
    && (!state || states[suspect.index] === state);
}

function showStage(suspect, place) {
  const [label, proposal] = ownShapes(suspect), { scene } = suspect, state = states[suspect.index];
  const sizes = { label: 0.055, proposal: 0.055, other: 0.035 };
  byId("before").replaceChildren(draw(scene, [...scene.shapes, ...label], sizes));
  byId("after").replaceChildren(draw(scene, [...scene.shapes, ...proposal], sizes));
  byId("now").textContent = label.length ? "The label now" : "No label now";
  byId("position").textContent = `${thousands(place + 1)} of ${thousands(listed.length)}`;
  byId("ask").textContent = question(suspect);
  const score = `score ${suspect.score.toFixed(2)} (${suspect.score >= data.likely ? "likely" : "less likely"})`;
  const facts = [KINDS[suspect.kind], suspect.split, score].filter(Boolean).join(", ");
  const others = scene.shapes.length ? "The thin white boxes are the other labels." : "";
  const numbers = scene.image ? [] : [...label, ...proposal].map(([role, , box]) => `The ${role}: ${box.join(", ")}`);
  byId("place").textContent = [facts, suspect.place, ...numbers, others, scene.note].filter(Boolean).join("\n");
  Object.assign(byId("verdict"), { textContent: VERDICTS[state] ?? "", hidden: state === UNDECIDED });
  byId("verdict").dataset.state = state;
}

function thumbnail(suspect) {
  const button = document.createElement("button"), caption = document.createElement("span");
  const mark = { [ACCEPTED]: "✓ ", [REJECTED]: "✕ " }[states[suspect.index]] ?? "";
  const prefix = { "wrong-box": "box of ", "missing-box": "+ " }[suspect.kind] ?? "";
  caption.textContent = mark + prefix + classesOf(suspect).join(" → ");
  button.append(draw(suspect.scene, ownShapes(suspect).flat()), caption);
  button.title = question(suspect);
  button.dataset.state = states[suspect.index];
  button.setAttribute("aria-current", suspect.index === current);
  button.onclick = () => { current = suspect.index; update(); };
  return button;
}

// Only one page of suspects is in the document, however many there are.
function show() {
  listed = suspects.filter(passesFilters());
  current = (listed.find(suspect => suspect.index >= current) ?? listed.at(-1))?.index ?? current;
  const place = position(), start = Math.max(place - place % PAGE, 0);
  byId("empty").hidden = place >= 0;
  byId("stage").hidden = place < 0;
  if (place >= 0) showStage(listed[place], place);
  byId("thumbnails").replaceChildren(...listed.slice(start, start + PAGE).map(thumbnail));
  const count = wanted => thousands(states.filter(state => state === wanted).length);
  byId("counts").textContent = `${count(ACCEPTED)} accepted, ${count(REJECTED)} rejected, ${count(UNDECIDED)} left`;
  byId("command").textContent = `${data.command} ${saved.name}`;
  byId("save").classList.toggle("unsaved", saved.states !== states.join(""));
  byId("undo").disabled = !undoable.length;
  byId("previous-page").disabled = start === 0;
  byId("next-page").disabled = start + PAGE >= listed.length;
}

function update() {
  show();
  const filters = FILTERS.map(id => byId(id).value);
  try {
    localStorage.setItem(STORAGE_KEY, JSON.stringify({ states: states.join(""), saved, current, filters }));
  } catch {
    say("This browser cannot keep your decisions. Save them before you close or reload the page.");
    window.onbeforeunload = event => { if (saved.states !== states.join("")) event.preventDefault(); };
  }
}

function stored() {
  try {
    return JSON.parse(localStorage.getItem(STORAGE_KEY));
  } catch {
    return null;  // `update` says so
  }
}

function move(steps) {
  current = listed[Math.min(Math.max(position() + steps, 0), listed.length - 1)]?.index ?? current;
  update();
}

function turnPage(pages) {
  move(pages * PAGE - position() % PAGE);
}

function decide(state) {
  if (!listed.length) return;
  const isLast = position() === listed.length - 1;
  undoable.push({ current, before: [[current, states[current]]] });
  states[current] = state;
  say(`${VERDICTS[state]}: ${question(suspects[current])}${isLast ? " That was the last one." : ""}`);
  move(1);
}

function undo() {
  const last = undoable.pop();
  if (!last) return;
  for (const [index, state] of last.before) states[index] = state;
  current = last.current;
  if (!passesFilters()(suspects[current])) for (const id of FILTERS) byId(id).value = "";
  say("Undone.");
  update();
}

// Each save has a name of its own. A browser would rename a second one, and the command would read the first.
function save() {
  const lines = suspects.filter(({ index }) => states[index] !== UNDECIDED)
    .map(({ index, record }) => `{"decision": "${IN_FILE[states[index]]}", ${record.slice(1)}`);
  if (!lines.length) return say("There is no decision to save yet.");
  const now = new Date(), local = new Date(now - 60000 * now.getTimezoneOffset());
  const time = local.toISOString().slice(0, 19).replace(/[-:]/g, "").replace("T", "-");
  const text = `{"format": ${data.format}, "decisions": [\n${lines.join(",\n")}\n]}\n`;
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([text], { type: "application/json" }));
  link.download = `decisions-${time}.json`;
  link.click();
  saved = { name: link.download, states: states.join("") };
  say(`Saved as ${saved.name}. The command below applies it.`);
  update();
}

// A rejection also holds for the nearly equal box that another model proposes.
async function load(file) {
  const identity = item => JSON.stringify([item.kind, item.split, item.file, item.image_id, item.annotation_id, item.category]);
  const alike = new Map(suspects.map(suspect => [identity(suspect), []]));
  for (const suspect of suspects) alike.get(identity(suspect)).push(suspect);
  const isNear = (box, { bbox, decision }) =>
    box.every((value, n) => Math.abs(value - bbox[n]) <= (decision === "reject" ? 0.15 * bbox[2 + n % 2] : 0));
  const indexOf = item => alike.get(identity(item))?.find(({ bbox }) => isNear(bbox, item))?.index;
  let decisions, known;
  try {
    const content = JSON.parse(await file.text());
    if (content.format !== data.format) throw new Error("another format");
    decisions = content.decisions.map(item => [indexOf(item), item.decision]);
    known = decisions.filter(([index, word]) => index >= 0 && Object.values(IN_FILE).includes(word));
  } catch {
    return say(`${file.name} is not a file of decisions that this page can read.`);
  }
  undoable.push({ current, before: known.map(([index]) => [index, states[index]]) });
  for (const [index, word] of known) states[index] = word === IN_FILE[ACCEPTED] ? ACCEPTED : REJECTED;
  const rest = known.length < decisions.length ? " The others are not about this page's suspects." : "";
  say(`Loaded ${thousands(known.length)} of ${thousands(decisions.length)} decisions.${rest}`);
  update();
}

function onKey(event) {
  // With another alphabet, take the letter that the key has on an English keyboard.
  const key = /^[ -~]+$/.test(event.key) ? event.key.toLowerCase() : event.code.replace("Key", "").toLowerCase();
  const isCommand = event.ctrlKey || event.metaKey || event.altKey;
  const keys = { a: "accept", r: "reject", u: "undo", z: "undo", s: "save", arrowleft: "previous", arrowright: "next" };
  if (!keys[key] || (isCommand && key !== "z") || (event.repeat && !key.startsWith("arrow"))) return;
  event.preventDefault();
  byId("review").scrollIntoView({ block: "nearest" });  // so that nothing is decided unseen
  byId(keys[key]).click();
}

function startReview() {
  fillFilter("kind", suspect => suspect.kind, KINDS);
  fillFilter("category", classesOf);
  fillFilter("split", suspect => suspect.split ?? []);
  byId("split").hidden = byId("split").length < 3;
  const actions = {
    "accept": () => decide(ACCEPTED), "reject": () => decide(REJECTED), undo, save,
    "previous": () => move(-1), "next": () => move(1),
    "previous-page": () => turnPage(-1), "next-page": () => turnPage(1),
    "load": () => byId("file").click(),
  };
  for (const [id, action] of Object.entries(actions)) byId(id).onclick = action;
  for (const id of FILTERS) byId(id).onchange = () => { current = 0; update(); };
  byId("file").onchange = ({ target }) => load(target.files[0]).then(() => { target.value = ""; });
  document.addEventListener("keydown", onKey);
  window.addEventListener("storage", ({ key, newValue }) => {  // from another tab with this page
    if (key !== STORAGE_KEY || !newValue) return;
    ({ saved } = JSON.parse(newValue));
    states = [...JSON.parse(newValue).states];
    show();
  });
  const before = stored();
  if (before) {
    ({ saved, current } = before);
    states = [...before.states];
    FILTERS.forEach((id, index) => { byId(id).value = before.filters[index]; });
  }
  update();
}

if (suspects.length) startReview();
