// The picture with its outlines: zoom, pan and window. Places run from 0 to 1 over the picture.
const LAYERS = {
  uncertain: { fill: "#ffffff55" },
  before: { dash: [9, 6] },
  reference: { dash: [2, 5] },
  heart: { dash: [2, 5], with: "reference" },
  label: { dash: [], width: 1 },
};
const FLAGGED = "#ff5c1a";

class Stage {
  // `tools` hears of the pointer, and `scene` says what to draw.
  constructor(node, tools, scene) {
    Object.assign(this, { node, scene, image: null, radius: 0.025, drawn: new WeakMap() });
    this.reset();
    new ResizeObserver(() => this.draw()).observe(node);
    node.oncontextmenu = (event) => event.preventDefault();
    node.addEventListener("wheel", (event) => {
      event.preventDefault();
      this.zoomBy(Math.exp(-clamp(event.deltaY, -120, 120) / 500), this.placeOf(event));
    }, { passive: false });
    node.onpointerdown = (event) => {
      if (this.drag) return; // A palm, while the pen draws
      node.setPointerCapture(event.pointerId);
      const isErasing = event.button === 5; // The pen's other end
      const isTool = isErasing || (tools.isChosen() && !event.button && !event.shiftKey);
      this.drag = { id: event.pointerId, x: event.clientX, y: event.clientY, kind: isTool ? "tool" : event.button === 2 ? "window" : "pan" };
      this.cursor = this.placeOf(event);
      if (isTool) tools.down(isErasing ? "eraser" : undefined);
    };
    node.onpointermove = (event) => {
      if (this.drag && this.drag.id !== event.pointerId) return;
      const [across, down] = this.drag ? [event.clientX - this.drag.x, event.clientY - this.drag.y] : [0, 0];
      if (this.drag) Object.assign(this.drag, { x: event.clientX, y: event.clientY });
      if (this.drag?.kind === "pan") return this.panBy(across, down);
      if (this.drag?.kind === "window") return this.windowBy(down / 600, Math.exp(across / 400));
      for (const each of [...event.getCoalescedEvents().slice(0, -1), event]) {
        this.cursor = this.placeOf(each);
        if (this.drag) tools.move();
      }
      if (tools.isChosen()) this.draw();
    };
    node.onpointerup = node.onpointercancel = (event) => {
      if (this.drag?.id !== event.pointerId) return;
      if (this.drag.kind === "tool") tools.up();
      this.drag = null;
    };
  }

  // Where the picture lies on the stage, in CSS pixels
  get box() {
    const [width, height] = this.image ? [this.image.width, this.image.height] : [1, 1];
    const scale = this.zoom * Math.min(this.node.clientWidth / width, this.node.clientHeight / height);
    const [x, y] = [this.node.clientWidth / 2 - this.centre[0] * width * scale, this.node.clientHeight / 2 - this.centre[1] * height * scale];
    return { x, y, width: width * scale, height: height * scale, scale };
  }

  placeOf(event) {
    const [box, corner] = [this.box, this.node.getBoundingClientRect()];
    return [(event.clientX - corner.x - box.x) / box.width, (event.clientY - corner.y - box.y) / box.height];
  }

  reset() {
    Object.assign(this, { zoom: 1, centre: [0.5, 0.5], level: 0.5, width: 1, cursor: [0.5, 0.5] });
    this.draw();
  }

  zoomBy(factor, fixed = this.cursor) {
    const zoom = clamp(this.zoom * factor, 1, 40);
    this.centre = zoom === 1 ? [0.5, 0.5] : this.centre.map((it, axis) => fixed[axis] + ((it - fixed[axis]) * this.zoom) / zoom);
    this.zoom = zoom;
    this.draw();
  }

  panBy(across, down) {
    this.centre = [clamp(this.centre[0] - across / this.box.width, 0, 1), clamp(this.centre[1] - down / this.box.height, 0, 1)];
    this.draw();
  }

  windowBy(level, width) {
    [this.level, this.width] = [clamp(this.level + level, 0, 1), clamp(this.width * width, 0.05, 2)];
    this.draw();
  }

  draw() {
    this.pending ??= requestAnimationFrame(() => {
      this.pending = null;
      const [box, isWindowed] = [this.box, this.level !== 0.5 || this.width !== 1];
      const view = JSON.stringify([box, this.node.clientWidth, this.node.clientHeight, devicePixelRatio]);
      for (const part of this.node.querySelectorAll("feComponentTransfer > *")) {
        part.setAttribute("slope", 1 / this.width);
        part.setAttribute("intercept", 0.5 - this.level / this.width);
      }
      element("picture").style.filter = isWindowed ? "url(#window)" : "";
      element("view-figures").textContent = !this.image ? "" : `${this.image.width} × ${this.image.height} px at ${Math.round(100 * box.scale)}%` +
        (isWindowed ? `, level ${Math.round(255 * this.level)}, width ${Math.round(255 * this.width)}` : "");
      if (view !== this.view || this.image !== this.drawnImage) { // A large film takes too long to draw at each stroke.
        const picture = Object.assign(this.cleared(element("picture")), { imageSmoothingQuality: "medium" });
        if (this.image) picture.drawImage(this.image, box.x, box.y, box.width, box.height);
        Object.assign(this, { view, drawnImage: this.image, drawn: new WeakMap() });
      }
      const overlay = this.cleared(element("overlay"));
      if (this.image) this.drawScene(overlay, box, this.scene());
    });
  }

  drawScene(context, box, { classes, size, opacity, outlines, marks, tool, stroke }) {
    Object.assign(context, { lineJoin: "round", textAlign: "center", font: "600 14px system-ui, sans-serif" });
    const write = (text, x, y, colour) => {
      Object.assign(context, { strokeStyle: "black", lineWidth: 4, fillStyle: colour }).setLineDash([]);
      context.strokeText(text, x, y);
      context.fillText(text, x, y);
    };
    for (const { mask, colour, isRejected } of classes) {
      const { area, edge } = this.onScreen(mask, size, box);
      Object.assign(context, { fillStyle: colour, globalAlpha: isRejected ? 0 : opacity }).fill(area);
      Object.assign(context, { globalAlpha: isRejected ? 0.35 : 1 }).fill(edge);
    }
    context.globalAlpha = 1;
    for (const [name, outline] of outlines) {
      const { fill, dash = [], width = 2 } = LAYERS[name];
      const path = new Path2D();
      path.addPath(new Path2D(outline), new DOMMatrix([box.width / UNITS, 0, 0, box.height / UNITS, box.x, box.y]));
      Object.assign(context, { fillStyle: fill, strokeStyle: "white", lineWidth: width }).setLineDash(dash);
      if (fill) context.fill(path, "evenodd");
      else context.stroke(path);
    }
    for (const { mask, name, colour, isRejected } of CLASSES.length > 1 ? classes : []) {
      const { middle } = this.onScreen(mask, size, box);
      if (middle) write(name + (isRejected ? " (rejected)" : ""), ...middle, colour);
    }
    for (const { number, box: [left, top, right, bottom] } of marks) {
      const [x, y] = [box.x + left * box.width, box.y + top * box.height];
      Object.assign(context, { strokeStyle: FLAGGED, lineWidth: 2 }).setLineDash([]);
      context.beginPath();
      context.roundRect(x, y, (right - left) * box.width, (bottom - top) * box.height, 10);
      context.stroke();
      write(number, x + 12, y + 19, FLAGGED);
    }
    this.node.classList.toggle("painting", !!tool);
    if (!tool) return;
    const isRound = tool === "brush" || tool === "eraser";
    Object.assign(context, { strokeStyle: "white", lineWidth: stroke ? 3 : 1.5 }).setLineDash(tool === "eraser" || tool === "cut" ? [4, 4] : []);
    context.beginPath();
    context.arc(box.x + this.cursor[0] * box.width, box.y + this.cursor[1] * box.height, isRound ? this.radius * box.height : 4, 0, 2 * Math.PI);
    context.stroke();
    context.beginPath();
    for (const [x, y] of stroke && !isRound ? stroke.points : []) context.lineTo(box.x + (x * box.width) / size[0], box.y + (y * box.height) / size[1]);
    context.closePath();
    context.stroke();
  }

  // A mask's own pixels at each row of the screen, so the time doesn't grow with the film.
  onScreen(mask, [width, height], box) {
    if (this.drawn.has(mask)) return this.drawn.get(mask);
    const rows = Array.from({ length: this.node.clientHeight }, (_, y) =>
      combined((mask[Math.floor(((y + 0.5 - box.y) / box.height) * height)] ?? []).map((it) => Math.round(box.x + (it * box.width) / width)), [], either));
    const found = { area: new Path2D(), edge: new Path2D(), middle: null };
    const add = (path, row, y) => row.forEach((start, at) => at % 2 || path.rect(start, y, row[at + 1] - start, 1));
    let widest = 0;
    rows.forEach((row, y) => {
      const core = (reach) => [-reach, reach].reduce((kept, step) => combined(kept, rows[y + step] ?? [], both), row);
      const narrowed = row.map((it, at) => (at % 2 ? Math.max(it - 2, row[at - 1]) : Math.min(it + 2, row[at + 1])))
        .map((it, at, all) => (at % 2 ? Math.max(it, all[at - 1]) : it));
      add(found.area, row, y);
      add(found.edge, combined(row, combined(core(2), narrowed, both), firstOnly), y);
      const roomy = [core(40), core(6)].find((it) => it.length) ?? [];
      const score = roomy.length && roomy[1] - roomy[0] + (core(40).length ? 1e5 : 0);
      if (score > widest) [widest, found.middle] = [score, [(roomy[0] + roomy[1]) / 2, y + 5]];
    });
    this.drawn.set(mask, found);
    return found;
  }

  cleared(canvas) {
    const [width, height] = [this.node.clientWidth, this.node.clientHeight].map((it) => Math.round(it * devicePixelRatio));
    if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
    const context = canvas.getContext("2d");
    context.reset();
    context.scale(devicePixelRatio, devicePixelRatio);
    return context;
  }
}
