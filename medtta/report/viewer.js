// One radiograph at a time. From disk it shows the stored preview; served, the file itself, and it takes decisions.
const viewer = element("viewer");
const byFile = new Map(rows.map((row) => [row.file, row]));
const layers = [...element("layers").querySelectorAll("input")];
const stage = new Stage(element("stage"), showTools);
const fullPictures = new Map();
const decidedHere = [];
let row = null; // On show
let study = null; // What was loaded for it; null until it can be seen
let place = 0; // In `chosen`. A study's other pictures may not be in it.
let isSaving = false;

const medtta = { loaded: (view) => (document.currentScript.view = view) };

function storedView(source) {
  return new Promise((resolve) => {
    const script = Object.assign(document.createElement("script"), { src: source });
    script.onload = script.onerror = () => resolve(script.view ?? {}) || script.remove();
    document.head.append(script);
  });
}

async function ask(path, body) {
  const options = body && { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(path, options).catch(() => Promise.reject(new Error("medtta review is not running any more")));
  if (response.ok) return response;
  throw Object.assign(new Error((await response.json().catch(() => ({}))).error ?? "this address is out of date"), { status: response.status });
}

async function load({ file, preview, dice }) {
  if (served) return (await ask(`study?${new URLSearchParams({ file })}`)).json();
  const script = preview.replace(/\.jpg$/, ".view.js");
  const [view, label] = await Promise.all([preview ? storedView(script) : {}, preview && dice !== null ? storedView(script.replace("previews", "work/labels")) : {}]);
  return { ...view, outlines: { ...view.outlines, ...label.outlines } };
}

async function imageOf(source) {
  const image = Object.assign(new Image(), { src: source });
  return source ? image.decode().then(() => image, () => null) : null;
}

// The latest three are kept: this one, the next, and the one before.
function fullPicture({ file }, checksum) {
  const key = `${checksum} ${file}`;
  const picture = fullPictures.get(key) ?? ask(`picture?${new URLSearchParams({ file })}`).then((it) => it.blob()).then(createImageBitmap).catch((error) => error);
  fullPictures.delete(key);
  fullPictures.set(key, picture);
  if (fullPictures.size > 3) fullPictures.delete(fullPictures.keys().next().value);
  return picture;
}

async function show(wanted) {
  if (wanted !== row) {
    Object.assign(stage, { image: null, paths: {}, tool: "", strokes: [], stroke: null }).reset();
    if (served) element("comment").value = "";
  }
  [row, study] = [wanted, null];
  place = chosen.includes(row) ? chosen.indexOf(row) : place;
  showText();
  const loaded = await load(wanted).catch((error) => ({ outlines: {}, problem: error.message }));
  const full = served && fullPicture(wanted, loaded.checksum);
  const image = await imageOf(loaded.picture ?? (served ? "" : wanted.preview));
  if (wanted !== row) return;
  Object.assign(row, loaded.row);
  const outlines = { ...loaded.outlines, classes: Object.values(loaded.classes ?? {}).join("") || undefined };
  stage.paths = Object.fromEntries(Object.entries(outlines).filter(([, path]) => path !== undefined).map(([name, path]) => [name, new Path2D(path)]));
  stage.image ??= image;
  if (loaded.problem) say(loaded.problem, true);
  element("stage-note").textContent = served ? "Loading the full picture" : image ? "" : wanted.preview ? "Its preview is missing. The folder previews must lie beside this page." : "It was not segmented, so it has no preview.";
  study = image || !served ? loaded : null;
  showText();
  if (!served) return;

  const picture = await full;
  if (wanted !== row) return;
  if (picture instanceof Error) element("stage-note").textContent = `${image ? "Only the preview can be shown" : "No picture"}: ${picture.message}`;
  else [stage.image, element("stage-note").textContent] = [picture, ""];
  study = loaded;
  showText();
  const next = nextUndecided();
  if (next) load(next).then((it) => fullPicture(next, it.checksum), () => {});
}

function showText() {
  describe(viewer, row);
  const decided = chosen.filter((it) => it.review).length;
  element("place").textContent = chosen.includes(row) ? `${place + 1} of ${chosen.length}` : "Not in the list";
  Object.assign(element("progress"), { max: chosen.length || 1, value: decided });
  element("decided").textContent = `${decided} of ${chosen.length} decided`;
  element("sibling").hidden = siblings().length < 2;
  element("sibling").firstChild.textContent = `Picture ${siblings().indexOf(row) + 1} of ${siblings().length} in this study`;
  element("header").textContent = Object.entries(study?.header ?? {}).map((pair) => pair.join(" ")).join(", ");
  element("history").replaceChildren(...(study?.history ?? []).map((it) => Object.assign(document.createElement("li"), {
    textContent: `${it.time.slice(0, 16).replace("T", " ")}, ${it.reviewer} ${it.decision.replace("undone", "undid that")}${it.comment && `: ${it.comment}`}`,
  })));
  for (const layer of layers) layer.parentElement.hidden = !stage.paths[layer.name];
  viewer.dataset.ready = study ? row.file : "";
  showLayers();
  stage.repaint();
}

function showLayers() {
  stage.shown = new Set(layers.filter((layer) => layer.checked).map((layer) => layer.name));
  stage.draw();
}

function showTools() {
  if (!served) return;
  element("accept").firstChild.textContent = stage.strokes.length ? "Save" : "Accept";
  for (const name of ["accept", "brush", "eraser"]) element(name).disabled = !!study && !stage.paths.mask;
  for (const name of ["brush", "eraser"]) element(name).setAttribute("aria-pressed", stage.tool === name);
}

function say(text, isError = false) {
  Object.assign(element("message"), { textContent: text[0] ? text[0].toUpperCase() + text.slice(1) : "", className: isError ? "error" : "" });
}

const siblings = () => (row.study ? rows.filter((it) => it.study === row.study) : [row]);
const nextUndecided = () => [...chosen.slice(place + 1), ...chosen.slice(0, place + 1)].find((it) => !it.review && it !== row);
const hasUnsaved = () => !!row && served && (stage.strokes.length > 0 || element("comment").value.trim() !== "");
const mayLeave = () => !hasUnsaved() || confirm("Discard what you have not saved for this study?");

function move(to) {
  if (to && mayLeave()) {
    say("");
    [stage.strokes, stage.tool] = [[], ""];
    if (served) element("comment").value = "";
    go({ open: to.file }, true);
  }
}

// Nothing is decided on a study that isn't on show yet, nor twice by one held key.
async function decide(decision, { file } = row, seen = study?.revision) {
  if (isSaving || seen === undefined) return;
  const [isOnShow, decided] = [file === row.file, byFile.get(file)];
  const [strokes, comment] = [decision === "accept" ? stage.strokes : [], decision === "undo" ? "" : element("comment").value.trim()];
  isSaving = true;
  try {
    Object.assign(decided, await (await ask("decide", { file, decision, seen, strokes, comment })).json());
    if (decision !== "undo") element("comment").value = "";
    if (decision === "accept" || decision === "reject") {
      [stage.strokes, stage.tool] = [[], ""];
      decidedHere.push({ file, seen: decided.revision });
      const next = row === decided && nextUndecided();
      say(`${decided.review}: ${file.split("/").pop()}${next ? "" : ". That was the last one."}`);
      if (next) return go({ open: next.file }, true);
    } else say(decision === "undo" ? "Undone" : "The comment is saved");
    if (isOnShow) show(row);
    else go({ open: file }, true);
  } catch (error) {
    say(`Not saved: ${error.message}`, true);
    if (error.status === 409) show(row);
  } finally {
    isSaving = false;
  }
}

// A stroke; or else this study's decision; or else the one that moved on to it.
function undo() {
  if (stage.strokes.length) return stage.undoStroke();
  if (isSaving) return;
  const last = decidedHere.at(-1);
  if (last?.file === row.file) decide("undo", decidedHere.pop(), study?.revision ?? last.seen);
  else if (row.review || !last) decide("undo");
  else if (mayLeave()) decide("undo", decidedHere.pop(), last.seen);
}

function pickTool(name) {
  if (!stage.paths.mask) return;
  Object.assign(stage, { tool: stage.tool === name ? "" : name, stroke: null, brush: stage.tool ? stage.brush : stage.centre }).repaint();
  element("stage").focus();
}

function arrow(across, down, event) {
  const step = stage.radius / 2;
  if (event?.shiftKey) stage.panBy(-60 * across, -60 * down);
  else if (stage.tool) stage.moveBrush([stage.brush[0] + across * step, stage.brush[1] + down * step]);
  else if (across) move(chosen[place + across]);
}

function closeViewer() {
  if (stage.tool) return pickTool(stage.tool);
  if (!mayLeave()) return;
  row = null;
  go({ open: "" }, true);
}

const KEYS = {
  j: () => move(chosen[place + 1]),
  k: () => move(chosen[place - 1]),
  s: () => move(siblings()[(siblings().indexOf(row) + 1) % siblings().length]),
  ArrowLeft: (event) => arrow(-1, 0, event),
  ArrowRight: (event) => arrow(1, 0, event),
  ArrowUp: (event) => arrow(0, -1, event),
  ArrowDown: (event) => arrow(0, 1, event),
  "+": () => stage.zoomBy(1.4),
  "=": () => stage.zoomBy(1.4),
  "-": () => stage.zoomBy(1 / 1.4),
  0: () => stage.reset(),
  ",": () => stage.windowBy(0.05, 1),
  ".": () => stage.windowBy(-0.05, 1),
  "<": () => stage.windowBy(0, 1.2),
  ">": () => stage.windowBy(0, 1 / 1.2),
  h: () => Object.assign(stage, { isClean: !stage.isClean }).draw(),
  "?": () => element("keys").toggleAttribute("open"),
  Escape: closeViewer,
  ...Object.fromEntries(layers.map((layer, index) => [index + 1, () => layer.click()])),
  ...(served && {
    a: (event) => event?.repeat || decide("accept"),
    r: (event) => event?.repeat || decide("reject"),
    u: (event) => event?.repeat || undo(),
    c: () => element("comment").focus(),
    b: () => pickTool("brush"),
    e: () => pickTool("eraser"),
    "[": () => Object.assign(stage, { radius: Math.max(stage.radius / 1.3, 0.001), stroke: null }).draw(),
    "]": () => Object.assign(stage, { radius: Math.min(stage.radius * 1.3, 0.2), stroke: null }).draw(),
  }),
};

function onKey(event) {
  const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  if ((event.ctrlKey && !event.altKey) || event.metaKey || (event.altKey && key.length > 1)) return; // AltGr types brackets.
  let action = row ? KEYS[key] : { "/": () => element("search").focus(), v: () => element("start").click() }[key];
  if (event.target.id === "comment") {
    const leave = () => element("stage").focus();
    action = { Escape: leave, Enter: event.shiftKey ? null : () => leave() || (event.target.value.trim() && decide("comment")) }[key];
  } else if (event.target.matches("#search, select")) action = null;
  else if (key === " " && row && stage.tool) action = () => event.repeat || (stage.stroke ? Object.assign(stage, { stroke: null }).draw() : stage.putDown());
  if (!action) return;
  event.preventDefault();
  action(event);
}

function follow() {
  const state = address();
  const wanted = byFile.get(state.open) ?? null;
  if (wanted !== row && !mayLeave()) return history.pushState(null, "", addressWith({ open: row.file }));
  if (wanted && !viewer.open) chosenBy = null;
  showList(state, !!wanted);
  if (!wanted) {
    [row, stage.strokes] = [null, []];
    return viewer.close();
  }
  if (!viewer.open) {
    say("");
    viewer.showModal();
    element("stage").focus();
  }
  show(wanted);
}

for (const button of viewer.querySelectorAll("[data-key]")) button.onclick = () => KEYS[button.dataset.key]();
element("layers").onchange = showLayers;
viewer.oncancel = (event) => event.preventDefault();
document.onkeydown = onKey;
window.onpopstate = follow;
window.onpageshow = () => setTimeout(() => row || follow()); // After Back, browsers put old values into the filters.
window.onbeforeunload = (event) => void (hasUnsaved() && event.preventDefault());
follow();
