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
const ABOUT = JSON.parse(element("about-it").textContent);
const CLASSES = ABOUT.classes;
const SIGNS = { accepted: "✓", abstained: "⚑", failed: "✕", skipped: "–" };
const MISSING = "Its preview is missing. The folder previews must lie beside this page.";
const NO_PREVIEW = "It was not segmented, so it has no preview.";
const byFile = new Map(rows.map((row) => [row.file, row]));
const byStudy = Map.groupBy(rows.filter((row) => row.study), (row) => row.study);
const spotChecked = new Set(ABOUT.spot.checked.map((file) => byFile.get(file)).filter(Boolean));
const made = (tag, properties) => Object.assign(document.createElement(tag), properties);
const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);
const counted = (count, one, many = `${one}s`) => `${count} ${count === 1 ? one : many}`;
const previewOf = (row) => row.preview + (row.revision ? `?${row.revision}` : ""); // A correction draws it anew.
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
  if (status === "spot") return ABOUT.spot.offered.map((file) => byFile.get(file)).filter(Boolean); // Random, so never narrowed
  const hasStatus = { flagged: needsReview, decided: (row) => row.review, all: () => true }[status] ?? ((row) => row.status === status);
  const found = rows.filter((row) => (!scanner || row.scanner === scanner) && hasStatus(row) &&
    (!text || row.file.toLowerCase().includes(text) || row.study.includes(text) || row.uid.includes(text)));
  const [key, sign] = sort.startsWith("-") ? [sort.slice(1), -1] : [sort, 1];
  const order = (first, second) => (first === null) - (second === null) || sign * ((first > second) - (first < second));
  return key ? found.sort((first, second) => order(first[key], second[key])) : found;
}

function describe(node, row, isNumbered = false) {
  const figures = [["confidence", row.confidence], ["Dice", row.dice]].filter(([, value]) => value !== null);
  const reasons = row.reason.split("; ").filter(Boolean).map((part) => capital(part.replace(/^expected Dice/, "confidence")));
  const texts = {
    status: `${SIGNS[row.status]} ${ABOUT.words[row.status]}`,
    review: row.review && `${row.review} in review`,
    figures: figures.map(([name, value]) => `${name}\u00a0${(Math.floor(1000 * value + 1e-6) / 1000).toFixed(3)}`).join(", "),
    reason: reasons.map((part, at) => (isNumbered && row.status === "abstained" ? `${at + 1}. ${part}` : part)).join("\n"),
    note: row.note,
    file: row.file,
    scanner: row.scanner,
  };
  for (const [name, text] of Object.entries(texts)) node.querySelector(`.${name}`).textContent = text;
  node.className = needsReview(row) ? "needs-review" : "";
}

function filterInWords() {
  const [{ status, scanner, search }, show] = [address(), element("status").selectedOptions[0]?.textContent];
  return status === "spot" ? "Showing: a spot check, at random" : `Showing: ${show}, of ${scanner || "all scanners"}${search && `, with “${search}”`}`;
}

// Wilson's 95% interval
function interval(count, total) {
  const [share, z] = [count / total, 1.96];
  const reach = z * Math.sqrt((share * (1 - share)) / total + (z / total) ** 2 / 4);
  return [-1, 1].map((sign) => Math.round((100 * Math.max(share + z ** 2 / 2 / total + sign * reach, 0)) / (1 + z ** 2 / total)));
}

function showSummary() {
  const waiting = rows.filter(needsReview);
  const studies = new Set(waiting.map((row) => row.study || `/${row.file}`)).size;
  const within = studies < waiting.length ? `, in ${counted(studies, "study", "studies")},` : "";
  element("to-do").textContent = waiting.length ? `${counted(waiting.length, "radiograph")}${within} ${waiting.length > 1 ? "need" : "needs"} a look` : "Nothing is waiting for review";
  const done = rows.filter((row) => row.doubtful && row.review).length;
  element("decided-count").textContent = done ? `(${done} of the flagged and failed have been decided)` : "";
  const checked = [...spotChecked].filter((row) => row.review);
  const [rejected, corrected] = ["rejected", "corrected"].map((how) => checked.filter((row) => row.review === how).length);
  const [low, high] = interval(rejected + corrected, checked.length);
  element("spot-check").hidden = !ABOUT.spot.offered.length && !checked.length;
  element("spot-check").lastElementChild.textContent = checked.length
    ? `of ${checked.length} accepted at random, people rejected ${rejected} and corrected ${corrected}. So ${low}% to ${high}% of all accepted masks would be (95% interval). Reload for more.`
    : `look at ${ABOUT.spot.offered.length} accepted radiographs, picked at random, to learn how far “accepted” can be trusted here.`;
}

function drafted() {
  const keys = served ? Object.keys(localStorage).filter((key) => key.startsWith("draft ")) : [];
  return new Set(keys.map((key) => JSON.parse(localStorage.getItem(key)).file));
}

function card(row, drafts) {
  const node = element("card").content.firstElementChild.cloneNode(true);
  const [picture, instead] = node.querySelector("a").children;
  const withoutPicture = (why) => Object.assign(instead, { textContent: why, hidden: false }) && picture.remove();
  describe(node, row);
  Object.assign(node.querySelector("a"), { href: addressWith({ open: row.file }), row });
  node.querySelector(".draft").hidden = !drafts.has(row.file);
  picture.onerror = () => withoutPicture(MISSING);
  if (row.preview) picture.src = previewOf(row);
  else withoutPicture(NO_PREVIEW);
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
  const drafts = drafted();
  element("cards").replaceChildren(...shown.map((row) => card(row, drafts)));
  element("shown").textContent = shown.length ? `${first + 1} to ${first + shown.length} of ${chosen.length}` : "None";
  element("legend").hidden = !shown.some((row) => row.preview);
  element("order").textContent = state.sort || state.status === "spot" ? "" : "Failed files first; then flagged chests, worst first; other flagged pictures; accepted ones; skipped files.";
  element("scanner").disabled = element("sort").disabled = state.status === "spot";
  showSummary();
  element("start").disabled = !chosen.length;
  for (const [name, target] of [["previous", page - 1], ["next", page + 1]]) {
    element(name).disabled = target < 1 || target > pages;
    element(name).onclick = () => change({ page: target });
  }
}

function change(changes, replace = false) {
  go({ page: 1, ...changes }, replace);
  if (element("list").getBoundingClientRect().top < 0) element("list").scrollIntoView();
}

for (const name of ["scanner", "status", "sort"]) element(name).onchange = () => change({ [name]: element(name).value });
element("search").oninput = ({ target }) => change({ search: target.value, ...(address().search ? {} : { status: "all", scanner: "" }) }, !!address().search);
element("filters").onsubmit = (event) => {
  event.preventDefault();
  element("start").click();
};
element("start").onclick = () => go({ open: (chosen.find((row) => !row.review) ?? chosen[0]).file });
for (const link of document.querySelectorAll(".totals a, #spot-check a, #scanners a")) link.onclick = () => element("list").scrollIntoView();
