// The picture with its outlines: zoom, pan, window and painting. Places run from 0 to 1 over the picture.
const UNITS = 10000; // Of outlines, as in outlines.py
const STYLES = {
  uncertain: { fill: "#cc79a777" },
  before: { line: "#56b4e9", dash: [9, 6] },
  reference: { line: "#f0e442", dash: [2, 4] },
  label: { line: "#00c896", width: 1.5 },
  classes: { line: "#ffffff", width: 1.5 },
  mask: { line: "#ffb000" },
};
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

class Stage {
  constructor(node, onStroke) {
    Object.assign(this, { node, onStroke, image: null, paths: {}, shown: new Set(), tool: "", radius: 0.025, strokes: [] });
    this.paint = document.createElement("canvas");
    this.reset();
    new ResizeObserver(() => this.draw()).observe(node);
    node.oncontextmenu = (event) => event.preventDefault();
    node.onwheel = (event) => {
      event.preventDefault();
      this.zoomBy(Math.exp(-clamp(event.deltaY, -120, 120) / 500), this.placeOf(event));
    };
    node.onpointerdown = (event) => {
      node.setPointerCapture(event.pointerId);
      this.drag = { x: event.clientX, y: event.clientY, kind: event.button === 2 ? "window" : "pan" };
      if (!this.tool || event.button || event.shiftKey) return;
      this.drag.kind = "paint";
      this.moveBrush(this.placeOf(event));
      this.putDown();
    };
    node.onpointermove = (event) => {
      const [across, down] = this.drag ? [event.clientX - this.drag.x, event.clientY - this.drag.y] : [0, 0];
      if (this.drag) Object.assign(this.drag, { x: event.clientX, y: event.clientY });
      if (this.drag?.kind === "pan") this.panBy(across, down);
      else if (this.drag?.kind === "window") this.windowBy(down / 600, Math.exp(across / 400));
      else if (this.tool) this.moveBrush(this.placeOf(event));
    };
    node.onpointerup = node.onpointercancel = () => (this.drag = this.stroke = null);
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
    Object.assign(this, { zoom: 1, centre: [0.5, 0.5], level: 0.5, width: 1, brush: [0.5, 0.5] });
    this.draw();
  }

  zoomBy(factor, fixed = this.tool ? this.brush : this.centre) {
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

  moveBrush(place) {
    this.brush = place.map((it) => Number(clamp(it, -0.5, 1.5).toFixed(5)));
    this.stroke?.points.push(this.brush);
    if (this.stroke) this.paintStroke({ ...this.stroke, points: this.stroke.points.slice(-2) });
    this.draw();
  }

  putDown() {
    this.strokes.push((this.stroke = { erase: this.tool === "eraser", radius: this.radius, points: [this.brush] }));
    this.repaint();
  }

  undoStroke() {
    this.strokes.pop();
    this.stroke = null;
    this.repaint();
  }

  // The mask with its strokes, for show only: the server paints them again on the mask's own pixels.
  repaint() {
    const scale = this.image ? Math.min(2048 / Math.max(this.image.width, this.image.height), 4) : 0;
    if (scale && (this.tool || this.strokes.length)) {
      Object.assign(this.paint, { width: this.image.width * scale, height: this.image.height * scale });
      const context = this.paint.getContext("2d");
      Object.assign(context, { fillStyle: STYLES.mask.line, strokeStyle: STYLES.mask.line, lineCap: "round", lineJoin: "round" });
      context.fill(placed(this.paths.mask ?? new Path2D(), { x: 0, y: 0, width: this.paint.width, height: this.paint.height }), "evenodd");
      this.strokes.forEach((stroke) => this.paintStroke(stroke));
    }
    this.onStroke();
    this.draw();
  }

  paintStroke({ erase, radius, points }) {
    const [context, { width, height }] = [this.paint.getContext("2d"), this.paint];
    Object.assign(context, { globalCompositeOperation: erase ? "destination-out" : "source-over", lineWidth: 2 * radius * height });
    context.beginPath();
    context.moveTo(points[0][0] * width + 0.01, points[0][1] * height);
    for (const [x, y] of points) context.lineTo(x * width, y * height);
    context.stroke();
  }

  draw() {
    this.pending ??= requestAnimationFrame(() => {
      this.pending = null;
      const [picture, overlay] = [...this.node.querySelectorAll("canvas")].map((canvas) => this.cleared(canvas));
      const [box, isWindowed] = [this.box, this.level !== 0.5 || this.width !== 1];
      for (const part of this.node.querySelectorAll("feComponentTransfer > *")) {
        part.setAttribute("slope", 1 / this.width);
        part.setAttribute("intercept", 0.5 - this.level / this.width);
      }
      picture.canvas.style.filter = isWindowed ? "url(#window)" : "";
      this.node.classList.toggle("painting", !!this.tool);
      element("view-figures").textContent = !this.image ? "" : `${this.image.width} × ${this.image.height} px at ${Math.round(100 * box.scale)}%` +
        (isWindowed ? `, level ${Math.round(255 * this.level)}, width ${Math.round(255 * this.width)}` : "");
      if (!this.image) return;
      picture.imageSmoothingQuality = "high";
      picture.drawImage(this.image, box.x, box.y, box.width, box.height);
      this.drawOverlay(overlay, box);
    });
  }

  drawOverlay(context, box) {
    const isEditing = this.tool || this.strokes.length;
    if (isEditing && !this.isClean) {
      context.globalAlpha = 0.22;
      context.drawImage(this.paint, box.x, box.y, box.width, box.height);
      context.globalAlpha = 1;
    }
    for (const [name, { fill, line, dash = [], width = 2 }] of Object.entries(STYLES)) {
      if (this.isClean || !this.paths[name] || !this.shown.has(name) || (name === "mask" && isEditing)) continue;
      Object.assign(context, { fillStyle: fill, strokeStyle: line, lineWidth: width, lineJoin: "round" }).setLineDash(dash);
      if (fill) context.fill(placed(this.paths[name], box), "evenodd");
      else context.stroke(placed(this.paths[name], box));
    }
    if (!this.tool) return;
    Object.assign(context, { strokeStyle: "white", lineWidth: this.stroke ? 3 : 1.5 }).setLineDash(this.tool === "eraser" ? [4, 4] : []);
    context.beginPath();
    context.arc(box.x + this.brush[0] * box.width, box.y + this.brush[1] * box.height, this.radius * box.height, 0, 2 * Math.PI);
    context.stroke();
  }

  cleared(canvas) {
    Object.assign(canvas, { width: this.node.clientWidth * devicePixelRatio, height: this.node.clientHeight * devicePixelRatio });
    canvas.getContext("2d").scale(devicePixelRatio, devicePixelRatio);
    return canvas.getContext("2d");
  }
}

function placed(path, box) {
  const moved = new Path2D();
  moved.addPath(path, new DOMMatrix([box.width / UNITS, 0, 0, box.height / UNITS, box.x, box.y]));
  return moved;
}
