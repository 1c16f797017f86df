// Each key's action. A button does what its key does.
function pickTool(name) {
  if (!hasMasks()) return;
  editor.lift();
  tool = tool === name ? "" : name;
  showTools();
}

function pickClass(it) {
  editor?.lift();
  active = it;
  showTools();
}

function edit(change) {
  return () => {
    if (!hasMasks()) return;
    reveal([active]);
    say(change() || "");
  };
}

const take = (source) => edit(() => (editor.offered(source, active) ? editor.take(source, active) : `There is no such outline of the ${active.name}`));

function arrow(across, down, event) {
  if (event.shiftKey) return stage.panBy(-60 * across, -60 * down);
  if (!tool) return across && move(chosen[place + across]);
  const step = Math.min(stage.radius / 2, 0.02);
  stage.cursor = [stage.cursor[0] + (across * step * study.size[1]) / study.size[0], stage.cursor[1] + down * step].map((it) => clamp(it, 0, 1));
  pointer.move();
  stage.draw();
}

function resizeBrush(factor) {
  editor?.lift();
  stage.radius = clamp(stage.radius * factor, 0.001, 0.2);
  stage.draw();
}

function cycleTint() {
  element("opacity").value = Number(element("opacity").value) >= 0.45 ? 0 : Number(element("opacity").value) + 0.15;
  stage.draw();
}

const once = (action) => (event) => event.repeat || event.detail > 1 || action(); // Not by a held key, or a double click
const closeViewer = () => pointer.up() ?? go({ open: "" }, true);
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
  h: () => element("hide").click(),
  n: () => pickClass(classRows[(classRows.indexOf(active) + 1) % classRows.length]),
  w: () => active.shown.click(),
  o: cycleTint,
  "?": () => element("keys").toggleAttribute("open"),
  Escape: (event) => (tool && event.key ? pickTool(tool) : closeViewer()),
  ...Object.fromEntries(layers.map((layer, index) => [index + 1, () => layer.click()])),
  ...(served && {
    a: once(() => decide("accept")),
    r: once(() => decide("reject")),
    z: once(() => row.review && decide("undo")),
    c: () => element("comment").focus(),
    ...Object.fromEntries([...viewer.querySelectorAll(".tool")].map(({ id, dataset }) => [dataset.key, () => pickTool(id)])),
    "[": () => resizeBrush(1 / 1.3),
    "]": () => resizeBrush(1.3),
    m: edit(() => editor.smooth(active.name)),
    t: take("reference"),
    g: take("before"),
    d: edit(() => CLASSES.length > 1 && editor.toggleRejected(active.name)),
    u: edit(() => !editor.undo() && "There is no edit to undo"),
    y: edit(() => !editor.redo() && "There is no edit to redo"),
  }),
};

function actionOf(event) {
  const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  if (event.target.id === "comment") {
    const leave = () => element("stage").focus();
    return { Escape: leave, Enter: event.shiftKey ? null : () => leave() || (event.target.value.trim() && decide("comment")) }[key];
  }
  if (event.target.matches("#search, select") || (event.target.id === "opacity" && key.startsWith("Arrow"))) return null;
  if ((event.ctrlKey && !event.altKey) || event.metaKey) return row && { z: event.shiftKey ? KEYS.y : KEYS.u, y: KEYS.y }[key]; // AltGr types brackets.
  if (event.altKey && key.length > 1) return null;
  if (!row) return { "/": () => element("search").focus(), v: () => element("start").click() }[key];
  if (key === " " && tool) return () => event.repeat || (editor?.stroke ? pointer.up() : pointer.down());
  return KEYS[key];
}

document.onkeydown = (event) => {
  const action = actionOf(event);
  if (!action) return;
  event.preventDefault();
  action(event);
  if (row && !viewer.contains(document.activeElement)) element("stage").focus();
};
for (const button of viewer.querySelectorAll("[data-key]")) button.onclick = (event) => KEYS[button.dataset.key](event);
for (const it of classRows) {
  it.node.querySelector(".class-name").onclick = () => pickClass(it);
  for (const drop of it.node.querySelectorAll(".drop")) drop.onclick = () => pickClass(it) ?? KEYS.d();
}
// After a click, Space and Enter must not press that button again on the next study.
viewer.onclick = (event) => event.detail && !event.target.closest("textarea, summary") && row && element("stage").focus();
viewer.oninput = ({ target }) => (target.id === "comment" ? localStorage.setItem(`comment ${row.file}`, target.value) : stage.draw());
viewer.oncancel = (event) => event.preventDefault();
window.onpopstate = follow;
window.onpageshow = () => setTimeout(() => row || follow()); // After Back, browsers put old values into the filters.
window.onbeforeunload = (event) => void (unsaved && event.preventDefault());
window.onstorage = ({ key }) => {
  if (key !== "address" || !row) return; // Another tab has reached the server anew.
  studies.clear();
  show(row);
};
follow();
