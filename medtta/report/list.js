// The list of radiographs. The address holds all that is chosen, so Back, reloading and links show the same page.
// Only one page of cards is ever in the document, however large the run. Text goes in as text, never as HTML.
const PAGE = 48;
const FILTERS = { scanner: "", status: "flagged", sort: "", search: "" };
const served = document.body.classList.contains("served");
const element = (id) => document.getElementById(id);
const scores = new Map(JSON.parse(element("scores").textContent));
const rows = JSON.parse(element("rows").textContent).map(
  ([scanner, status, doubtful, review, confidence, file, study, uid, preview, reason, note]) =>
    ({ scanner, status, doubtful, review, confidence, dice: scores.get(file) ?? null, file, study, uid, preview, reason, note }),
);
const needsReview = (row) => row.doubtful && !row.review;
let chosen = [];
let chosenBy = null;

function address() {
  return { ...FILTERS, page: "1", open: "", ...Object.fromEntries(new URLSearchParams(location.hash.slice(1))) };
}

function addressWith(changes) {
  const parts = Object.entries({ ...address(), ...changes });
  return `#${new URLSearchParams(parts.filter(([name, value]) => value && `${name}${value}` !== "page1"))}`;
}

function go(changes, replace = false) {
  history[replace ? "replaceState" : "pushState"](null, "", addressWith(changes));
  follow();
}

function choose({ scanner, status, sort, search }) {
  const text = search.trim().toLowerCase();
  const hasStatus = { flagged: needsReview, decided: (row) => row.review, all: () => true }[status] ?? ((row) => row.status === status);
  const found = rows.filter((row) => (!scanner || row.scanner === scanner) && hasStatus(row) &&
    (!text || row.file.toLowerCase().includes(text) || row.study.includes(text) || row.uid.includes(text)));
  const [key, sign] = sort.startsWith("-") ? [sort.slice(1), -1] : [sort, 1];
  const order = (first, second) => (first === null) - (second === null) || sign * ((first > second) - (first < second));
  return key ? found.sort((first, second) => order(first[key], second[key])) : found;
}

function describe(node, row) {
  const figures = [["confidence", row.confidence], ["Dice", row.dice]].filter(([, value]) => value !== null);
  const texts = {
    status: row.status,
    review: row.review && `${row.review} in review`,
    figures: figures.map(([name, value]) => `${name}\u00a0${(Math.floor(1000 * value + 1e-6) / 1000).toFixed(3)}`).join(", "),
    reason: row.reason.split("; ").map((part) => part.charAt(0).toUpperCase() + part.slice(1)).join("\n"),
    note: row.note,
    file: row.file,
    scanner: row.scanner,
    study: row.study && `Study ${row.study}`,
  };
  for (const [name, text] of Object.entries(texts)) node.querySelector(`.${name}`).textContent = text;
  node.className = row.status;
}

function card(row) {
  const node = element("card").content.firstElementChild.cloneNode(true);
  const [picture, instead] = node.querySelector("a").children;
  const withoutPicture = (why) => Object.assign(instead, { textContent: why, hidden: false }) && picture.remove();
  describe(node, row);
  node.querySelector("a").href = addressWith({ open: row.file });
  picture.onerror = () => withoutPicture("Its preview is missing. The folder previews must lie beside this page.");
  if (row.preview) picture.src = row.preview;
  else withoutPicture("It was not segmented, so it has no preview.");
  return node;
}

// While the viewer is open the choice stays as it was, so that a study that was just decided can be gone back to.
function showList(state, isViewing) {
  const filters = JSON.stringify(Object.keys(FILTERS).map((name) => state[name]));
  if (filters !== chosenBy || !isViewing) [chosen, chosenBy] = [choose(state), filters];
  for (const name of Object.keys(FILTERS)) if (element(name).value !== state[name]) element(name).value = state[name];
  if (isViewing) return;
  const pages = Math.max(Math.ceil(chosen.length / PAGE), 1);
  const page = Math.min(Math.max(parseInt(state.page) || 1, 1), pages);
  const first = (page - 1) * PAGE;
  const shown = chosen.slice(first, first + PAGE);
  element("cards").replaceChildren(...shown.map(card));
  element("shown").textContent = shown.length ? `${first + 1} to ${first + shown.length} of ${chosen.length}` : "None";
  element("legend").hidden = !shown.some((row) => row.preview);
  element("legend-before").hidden = !shown.some((row) => row.status === "abstained");
  element("to-review").textContent = new Set(rows.filter(needsReview).map((row) => row.study || `/${row.file}`)).size;
  element("start").disabled = !chosen.length;
  for (const [name, target] of [["previous", page - 1], ["next", page + 1]]) {
    element(name).disabled = target < 1 || target > pages;
    element(name).onclick = () => change({ page: target });
  }
}

function change(changes, replace = false) {
  go({ page: 1, ...changes }, replace);
  element("list").scrollIntoView();
}

for (const name of ["scanner", "status", "sort"]) element(name).onchange = () => change({ [name]: element(name).value });
element("search").oninput = ({ target }) => change({ search: target.value, ...(address().search ? {} : { status: "all" }) }, !!address().search);
element("filters").onsubmit = (event) => {
  event.preventDefault();
  element("start").click();
};
element("start").onclick = () => go({ open: (chosen.find((row) => !row.review) ?? chosen[0]).file });
for (const link of document.querySelectorAll(".totals a, #scanners a")) link.onclick = () => element("list").scrollIntoView();
