// One radiograph's masks, with the tools that change them. What is shown is these masks, and so is what is saved.
class Editor {
  constructor(study, onChange) {
    const saved = { masks: study.masks, rejected: study.rejected };
    Object.assign(this, { study, size: study.size, onChange, saved, now: saved, past: [], future: [], stroke: null });
    this.key = study.revision && `draft ${study.revision.replace(/^\d+-/, "")}`; // The picture, and the model's mask of it
    const draft = this.key && JSON.parse(localStorage.getItem(this.key));
    if (draft) [this.past, this.now] = [[saved], { masks: { ...saved.masks, ...draft.masks }, rejected: draft.rejected ?? saved.rejected }];
  }

  // As the server takes it
  get changes() {
    const masks = Object.entries(this.now.masks).filter(([name, mask]) => !isSame(mask, this.saved.masks[name]));
    return { masks: Object.fromEntries(masks), rejected: String(this.now.rejected) === String(this.saved.rejected) ? null : this.now.rejected };
  }

  get isChanged() {
    const { masks, rejected } = this.changes;
    return Object.keys(masks).length > 0 || rejected !== null;
  }

  // Returns whether the browser had room for it.
  keepDraft(file) {
    if (!this.isChanged) return this.dropDraft() ?? true;
    try {
      localStorage.setItem(this.key, JSON.stringify({ file, ...this.changes }));
      return true;
    } catch {
      return false;
    }
  }

  dropDraft() {
    localStorage.removeItem(this.key);
  }

  // `isNew` starts a step of its own for undo.
  set(change, isNew = true) {
    if (isNew) [this.past, this.future] = [[...this.past, this.now], []];
    this.now = { ...this.now, ...change };
    this.onChange();
  }

  // Lung and heart give way to each other, where the model has them so.
  setMasks(masks, isNew) {
    const all = { ...this.now.masks, ...masks };
    for (const { name } of CLASSES.filter((it) => it.exclusive && masks[it.name])) {
      const added = minus(masks[name], this.now.masks[name]);
      for (const other of CLASSES.filter((it) => it.exclusive && !masks[it.name])) all[other.name] = minus(all[other.name], added);
    }
    this.set({ masks: all }, isNew);
  }

  step(from, to) {
    this.stroke = null;
    if (!from.length) return false;
    to.push(this.now);
    this.now = from.pop();
    this.onChange();
    return true;
  }

  undo = () => this.step(this.past, this.future);
  redo = () => this.step(this.future, this.past);

  // Points are in the film's pixels. Returns what to tell the reviewer, if nothing could be done.
  putDown(tool, name, point, radius) {
    const mask = this.now.masks[name];
    if (tool === "island") {
      const part = partAt(mask, point);
      return isEmpty(part) ? `There is no part of the ${name} there` : this.setMasks({ [name]: minus(mask, part) });
    }
    if (tool === "fill") {
      const hole = partAt(minus(mask.map(() => [0, this.size[0]]), mask), point);
      const isOpen = hole[0].length || hole.at(-1).length || hole.some((row) => row[0] === 0 || row.at(-1) === this.size[0]);
      return isOpen || isEmpty(hole) ? `That is no closed hole in the ${name}. The lasso adds an open area` : this.setMasks({ [name]: plus(mask, hole) });
    }
    this.stroke = { tool, name, radius, points: [] };
    this.moveTo(point);
  }

  moveTo(point) {
    const { tool, name, radius, points } = this.stroke;
    points.push(point);
    if (tool !== "brush" && tool !== "eraser") return;
    const covered = inside([swept(points.at(-2) ?? point, point, radius)], this.size);
    this.setMasks({ [name]: (tool === "brush" ? plus : minus)(this.now.masks[name], covered) }, points.length === 1);
  }

  lift() {
    const { tool, name, points } = this.stroke ?? {};
    this.stroke = null;
    if ((tool !== "lasso" && tool !== "cut") || points.length < 3) return this.onChange();
    this.setMasks({ [name]: (tool === "lasso" ? plus : minus)(this.now.masks[name], inside([points], this.size)) });
  }

  smooth(name) {
    this.setMasks({ [name]: smoothed(this.now.masks[name], this.size[0], Math.ceil(Math.max(...this.size) / 120)) });
  }

  toggleRejected(name) {
    this.set({ rejected: CLASSES.map((it) => it.name).filter((it) => this.now.rejected.includes(it) !== (it === name)) });
  }

  // The built-in model's outline of a class ("reference"), or the unadapted model's ("before"), if there is one
  offered(source, { name, kind }) {
    const { outlines, classes_before: before = {} } = this.study;
    if (kind === "lung") return lungShares(null) && outlines[source];
    return source === "before" ? before[name] : kind === "heart" ? outlines.heart : undefined;
  }

  take(source, active) {
    const polygons = polygonsOf(this.offered(source, active), this.size);
    const shares = active.kind === "lung" ? lungShares(polygons) : { [active.name]: polygons };
    this.setMasks(Object.fromEntries(Object.entries(shares).map(([name, own]) => [name, inside(own, this.size)])));
  }
}

// An outline of both lungs, shared out among the lung classes. Null if they are lobes or zones, which it can't tell.
function lungShares(polygons) {
  const lungs = CLASSES.filter((it) => it.kind === "lung");
  if (lungs.length === 1) return { [lungs[0].name]: polygons };
  if (String(lungs.map((it) => it.side).sort()) !== "left,right") return null;
  const middle = (corners) => corners.reduce((sum, [x]) => sum + x, 0) / corners.length;
  const centre = polygons && middle(polygons.flat());
  return Object.fromEntries(lungs.map(({ name, side }) => [name, polygons?.filter((it) => middle(it) < centre === (side === "right"))]));
}
