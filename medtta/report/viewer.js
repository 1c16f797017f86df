// One radiograph at a time: showing it, moving on, and deciding.
const LEAST_LOOK = 500; // Milliseconds between two decisions. A quicker one is a double click, on a study unseen.
const viewer = element("viewer");
const layers = [...element("layers").querySelectorAll("input[name]")];
const classRows = CLASSES.map((it, at) => ({ ...it, node: element("classes").children[at], shown: element("classes").children[at].firstElementChild }));
let row = null; // On show
let study = null; // What was loaded for it; null until it can be seen
let editor = null;
let place = 0; // In `chosen`. A study's other pictures may not be in it.
let active = classRows[0];
let tool = "";
let lastDecision = -Infinity;
let saving = Promise.resolve();
let unsaved = 0; // Decisions on their way

const point = () => stage.cursor.map((it, axis) => it * study.size[axis]);
const hasMasks = () => !!study?.masks[active.name];
const pointer = {
  isChosen: () => !!tool,
  down(used = tool) {
    if (!served || !hasMasks()) return;
    reveal([active]);
    say(editor.putDown(used, active.name, point(), stage.radius * study.size[1]) ?? "");
  },
  move: () => editor?.stroke && editor.moveTo(point()),
  up: () => editor?.lift(),
};
const stage = new Stage(element("stage"), pointer, scene);

function scene() {
  const isShown = study && !element("hide").checked;
  const shown = (name) => layers.some((it) => it.checked && it.name === (LAYERS[name]?.with ?? name));
  const reasons = row?.reason.split("; ") ?? [];
  return {
    size: study?.size,
    opacity: Number(element("opacity").value),
    classes: classRows.filter((it) => isShown && it.shown.checked && editor.now.masks[it.name])
      .map((it) => ({ ...it, mask: editor.now.masks[it.name], isRejected: editor.now.rejected.includes(it.name) })),
    outlines: Object.entries(isShown ? study.outlines : {}).filter(([name, outline]) => outline && shown(name)),
    marks: (isShown && !row.review && !tool ? (study.marks ?? []) : []).map((it) => ({ ...it, number: reasons.indexOf(it.text) + 1 })).filter((it) => it.number && (it.class === active.name || CLASSES.length === 1)),
    tool: editor?.stroke?.tool ?? tool,
    stroke: editor?.stroke,
  };
}

// Returns whether any of them was hidden.
function reveal(classes = classRows) {
  const wasHidden = element("hide").checked || classes.some((it) => !it.shown.checked);
  element("hide").checked = false;
  for (const it of classes) it.shown.checked = true;
  stage.draw();
  return wasHidden;
}

async function show(wanted) {
  if (wanted !== row) {
    Object.assign(stage, { image: null }).reset();
    [tool, element("stage-note").textContent] = ["", "Loading"];
    reveal();
    if (served) element("comment").value = localStorage.getItem(`comment ${wanted.file}`) ?? "";
  }
  const isNew = wanted !== row;
  [row, study, editor] = [wanted, null, null];
  place = chosen.includes(row) ? chosen.indexOf(row) : place;
  showText();
  if (row.isSaving) await saving;
  const loaded = await load(wanted).catch((error) => error);
  if (wanted !== row) return;
  element("stage-note").textContent = loaded instanceof Error ? `It can't be shown: ${loaded.message}` : loaded.note;
  if (loaded instanceof Error) return;
  Object.assign(row, loaded.row);
  [study, editor, stage.image] = [loaded, new Editor(loaded, edited), loaded.image];
  if (isNew) active = classRows.find((it) => it.name === (loaded.marks?.[0]?.class ?? loaded.flagged?.[0])) ?? active;
  if (loaded.problem) say(loaded.problem, true);
  else if (editor.isChanged && !element("message").className) say("Your unsaved edits are back");
  showText();
  // One after the other, and once this one is drawn
  for (const next of undecided(2)) await new Promise((resolve) => setTimeout(resolve, 40)).then(() => wanted === row && load(next)).catch(() => {});
}

function edited() {
  if (editor.stroke) return stage.draw();
  if (!editor.keepDraft(row.file)) say("This browser has no room to keep your edits, so save them before you leave", true);
  showTools();
}

function showText() {
  describe(viewer, row, true);
  const left = chosen.filter((it) => !it.review).length;
  element("place").textContent = chosen.includes(row) ? `${place + 1} of ${chosen.length}` : "Not listed";
  element("decided").textContent = `${left} left`;
  element("filter").textContent = filterInWords();
  element("header").textContent = Object.entries(study?.header ?? {}).map((pair) => pair.join(" ")).join(", ");
  element("history").replaceChildren(...(study?.history ?? []).map((it) => made("li", {
    textContent: `${it.time.slice(0, 16).replace("T", " ")}, ${it.reviewer} ${it.decision.replace("undone", "took that back")}${it.comment && `: ${it.comment}`}`,
  })));
  const title = made("small", { textContent: "This study's pictures " });
  title.append(made("kbd", { textContent: "S" }));
  element("siblings").replaceChildren(...(siblings().length < 2 ? [] : [title, ...siblings().slice(0, 24).map(thumbnail)]));
  for (const layer of layers) layer.parentElement.hidden = !study?.outlines[layer.name];
  for (const side of viewer.querySelectorAll(".side")) side.hidden = !study?.outlines.reference || row.note.includes("wrong side");
  viewer.dataset.ready = study ? row.file : "";
  showTools();
}

function thumbnail(it) {
  const button = made("button", { title: it.file, ariaPressed: String(it === row), onclick: () => move(it) });
  button.append(it.preview ? made("img", { src: previewOf(it), alt: it.file }) : ABOUT.words[it.status]);
  return button;
}

function showTools() {
  for (const it of classRows) {
    const isRejected = !!editor?.now.rejected.includes(it.name);
    it.node.className = isRejected ? "dropped" : "";
    it.node.querySelector(".class-name").ariaPressed = String(it === active && CLASSES.length > 1);
    it.node.querySelector("b").textContent = study?.flagged?.includes(it.name) ? " ⚑" : "";
    for (const text of it.node.querySelectorAll(".drop span")) text.textContent = isRejected ? "Keep" : "Reject";
  }
  stage.draw();
  if (!served) return;
  element("accept").firstChild.textContent = editor?.isChanged ? "Save " : "Accept ";
  element("take-back").hidden = !row.review;
  // Buttons that can't be used only look so, since a disabled one would lose the focus.
  const usable = {
    undo: editor?.past.length,
    redo: editor?.future.length,
    "take-reference": editor?.offered("reference", active),
    "take-before": editor?.offered("before", active),
  };
  for (const button of [...element("tools").querySelectorAll("button"), element("accept")]) {
    button.ariaDisabled = String(!hasMasks() || (button.id in usable && !usable[button.id]));
    if (button.matches(".tool")) button.ariaPressed = String(tool === button.id);
  }
}

function say(text, isError = false) {
  Object.assign(element("message"), { textContent: capital(text), className: isError ? "error" : "" });
}

const siblings = () => byStudy.get(row.study) ?? [row];

function undecided(count) {
  const found = [];
  for (let step = 1; step <= chosen.length && found.length < count; step++) {
    const it = chosen[(place + step) % chosen.length];
    if (!it.review && it !== row) found.push(it);
  }
  return found;
}

function move(to) {
  if (!to) return;
  editor?.lift();
  say("");
  go({ open: to.file }, true);
}

function decide(decision) {
  if (!study) return;
  const isVerdict = decision === "accept" || decision === "reject";
  if (isVerdict && performance.now() - lastDecision < LEAST_LOOK) return;
  editor.lift();
  if (decision === "accept" && !hasMasks()) return say("It has no mask, so it can only be rejected", true);
  if (decision === "accept" && reveal()) return say("Some outlines were hidden. Look at them, and then accept", true);
  if (decision === "reject" && editor.isChanged && !confirm("Reject this radiograph, and throw your edits away?")) return;
  const comment = decision === "undo" ? "" : element("comment").value.trim();
  const body = { file: row.file, decision, seen: study.revision, comment, is_spot_check: address().status === "spot", ...(decision === "accept" && editor.changes) };
  const [next] = isVerdict ? undecided(1) : [];
  save(row, editor, body, isVerdict, next ? "" : ". That was the last one");
  if (isVerdict) lastDecision = performance.now();
  if (next) go({ open: next.file }, true);
  else show(row);
}

// The next study is shown at once. If saving fails, this one comes back, with its edits.
function save(decided, edits, body, isVerdict, ending) {
  const before = decided.review;
  Object.assign(decided, { isSaving: true, review: isVerdict ? `${body.decision}ed` : before });
  unsaved++;
  saving = saving.then(async () => {
    try {
      Object.assign(decided, await (await ask("decide", body)).json());
      if (isVerdict) edits.dropDraft();
      if (body.is_spot_check) spotChecked.add(decided);
      if (body.comment) localStorage.removeItem(`comment ${decided.file}`);
      if (body.comment && row === decided) element("comment").value = "";
      const name = decided.file.split("/").pop();
      say(isVerdict ? `${decided.review}: ${name}${ending}` : body.decision === "undo" ? "The decision is taken back" : "The comment is saved");
      studies.delete(decided.file);
    } catch (error) {
      decided.review = before;
      if (error.status) studies.delete(decided.file);
      if (row !== decided) go({ open: decided.file }, true);
      say(`Not saved: ${error.message}`, true);
    } finally {
      decided.isSaving = false;
      unsaved--;
      if (!row) follow();
    }
  });
}

function follow() {
  const state = address();
  const wanted = byFile.get(state.open) ?? null;
  if (wanted && !viewer.open) chosenBy = null;
  showList(state, !!wanted);
  Object.assign(element("list-message"), { hidden: !!wanted || !state.open, textContent: `${state.open} is not in this run any more.` });
  if (!wanted) {
    const last = row;
    [row, study, editor] = [null, null, null];
    studies.clear();
    viewer.close();
    if (last) ([...document.querySelectorAll("article a")].find((it) => it.row === last) ?? element("start")).focus();
    return;
  }
  if (!viewer.open) {
    say("");
    viewer.showModal();
    element("stage").focus();
  }
  show(wanted);
}
