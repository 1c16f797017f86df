// Only one page of cards is ever in the document, however large the run. Text goes in as text, never as HTML.
const PAGE = 48;
const element = (id) => document.getElementById(id);
const rows = JSON.parse(element("rows").textContent).map(
  ([scanner, status, flagged, confidence, dice, file, study, reason, preview]) =>
    ({ scanner, status, flagged, confidence, dice, file, study, reason, preview }),
);
let first = 0;

function card(row) {
  const node = element("card").content.firstElementChild.cloneNode(true);
  const figures = [["confidence", row.confidence], ["Dice", row.dice]].filter(([, value]) => value !== null);
  const texts = {
    status: row.status,
    figures: figures.map(([name, value]) => `${name} ${value.toFixed(3)}`).join(", "),
    reason: row.reason,
    file: row.file,
    scanner: row.scanner < 0 ? "" : element("scanner").options[row.scanner + 1].text,
    study: row.study && `Study ${row.study}`,
  };
  for (const [name, text] of Object.entries(texts)) node.querySelector(`.${name}`).textContent = text;
  node.className = row.status;
  const link = node.querySelector("a");
  if (row.preview) link.href = link.firstElementChild.src = row.preview;
  else link.remove();
  return node;
}

function show(start) {
  const scanner = element("scanner").value;
  const status = element("status").value;
  const chosen = rows.filter((row) =>
    (scanner === "" || row.scanner === Number(scanner)) &&
    (status === "flagged" ? row.flagged : status === "" || row.status === status));
  first = start;
  const page = chosen.slice(first, first + PAGE);
  element("cards").replaceChildren(...page.map(card));
  element("shown").textContent = page.length ? `${first + 1} to ${first + page.length} of ${chosen.length}` : "None";
  element("previous").disabled = first === 0;
  element("next").disabled = first + PAGE >= chosen.length;
}

element("scanner").onchange = element("status").onchange = () => show(0);
element("previous").onclick = () => show(first - PAGE);
element("next").onclick = () => show(first + PAGE);
show(0);
