// A mask is a list of rows. Each row lists the columns at which the mask starts and ends, in turn, as in spans.py.
// No mask is ever changed, and a new one shares its untouched rows. So a large film is quick, and undo is cheap.
const UNITS = 10000; // Of outlines, as in outlines.py
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

function combined(first, second, keeps) {
  const row = [];
  for (let i = 0, j = 0; i < first.length || j < second.length; ) {
    const column = Math.min(first[i] ?? Infinity, second[j] ?? Infinity);
    while (first[i] === column) i++;
    while (second[j] === column) j++;
    if (!!keeps(i % 2, j % 2) !== (row.length % 2 === 1)) row.push(column);
  }
  return row;
}

const either = (first, second) => first || second;
const both = (first, second) => first && second;
const firstOnly = (first, second) => first && !second;
const plus = (mask, other) => mask.map((row, y) => (other[y].length ? combined(row, other[y], either) : row));
const minus = (mask, other) => mask.map((row, y) => (other[y].length && row.length ? combined(row, other[y], firstOnly) : row));
const isEmpty = (mask) => mask.every((row) => !row.length);
const isSame = (mask, other) => mask.every((row, y) => row === other[y] || String(row) === String(other[y]));

// The pixels whose centres lie inside. One polygon in another is a hole.
function inside(polygons, [width, height]) {
  const rows = Array.from({ length: height }, () => []);
  for (const corners of polygons) {
    corners.forEach(([x, y], index) => {
      const [toX, toY] = corners[(index + 1) % corners.length];
      for (let row = Math.max(Math.ceil(Math.min(y, toY) - 0.5), 0); row < Math.min(Math.max(y, toY) - 0.5, height); row++) {
        rows[row].push(clamp(Math.round(x + ((toX - x) * (row + 0.5 - y)) / (toY - y)), 0, width));
      }
    });
  }
  return rows.map((row) => (row.length ? combined(row.sort((first, second) => first - second), [], either) : row));
}

// What a round brush covers on its way between two points
function swept([x, y], [toX, toY], radius) {
  const start = Math.atan2(toY - y, toX - x) + Math.PI / 2;
  return Array.from({ length: 66 }, (_, index) => {
    const [angle, [middleX, middleY]] = [start + (Math.PI * (index - (index > 32))) / 32, index > 32 ? [toX, toY] : [x, y]];
    return [middleX + radius * Math.cos(angle), middleY + radius * Math.sin(angle)];
  });
}

function polygonsOf(outline, [width, height]) {
  return outline.split("Z").filter(Boolean).map((path) => {
    const numbers = path.slice(1).split(" ").map(Number);
    return Array.from({ length: numbers.length / 2 }, (_, at) => [(numbers[2 * at] * width) / UNITS, (numbers[2 * at + 1] * height) / UNITS]);
  });
}

// The connected part that holds a point. It is empty if the point lies outside the mask.
function partAt(mask, [x, y]) {
  const part = mask.map(() => []);
  const waiting = [[Math.floor(y), Math.floor(x), Math.floor(x) + 1]];
  while (waiting.length) {
    const [row, from, to] = waiting.pop();
    for (let at = 0; at < (mask[row]?.length ?? 0); at += 2) {
      const [start, end] = mask[row].slice(at, at + 2);
      if (start >= to || end <= from || part[row].includes(start)) continue;
      part[row] = combined(part[row], [start, end], either);
      waiting.push([row - 1, start, end], [row + 1, start, end]);
    }
  }
  return part;
}

// Each pixel follows most of the square around it.
function smoothed(mask, width, reach) {
  const steps = new Int32Array(width + 1); // Summed from the left, these count the square's rows in each column.
  const count = (y, sign) => mask[clamp(y, 0, mask.length - 1)].forEach((column, at) => (steps[column] += at % 2 ? -sign : sign));
  const columns = new Int32Array(width);
  const at = (x) => columns[clamp(x, 0, width - 1)];
  for (let y = -reach; y < reach; y++) count(y, 1);
  return mask.map((_, y) => {
    count(y + reach, 1);
    for (let x = 0, sum = 0; x < width; x++) columns[x] = sum += steps[x];
    const row = [];
    let sum = 0;
    for (let x = -reach; x < reach; x++) sum += at(x);
    for (let x = 0; x < width; x++) {
      sum += at(x + reach);
      if (2 * sum > (2 * reach + 1) ** 2 !== (row.length % 2 === 1)) row.push(x);
      sum -= at(x - reach);
    }
    count(y - reach, -1);
    return row.length % 2 ? [...row, width] : row;
  });
}
