// Getting a study: from disk its stored preview, and from the server the file itself and its masks.
const medtta = { loaded: (view) => (document.currentScript.view = view) };
const KEPT = 4; // This study, the one before, and the next two
const studies = new Map();
if (served) localStorage.setItem("address", location.pathname); // So that older tabs and links find the server again

function storedView(source) {
  return new Promise((resolve) => {
    const script = Object.assign(document.createElement("script"), { src: source });
    script.onload = script.onerror = () => resolve(script.view ?? {}) || script.remove();
    document.head.append(script);
  });
}

async function ask(path, body) {
  const options = body && { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch((localStorage.getItem("address") ?? "") + path, options).catch(() => null);
  element("connection").hidden = !!response && response.status !== 403;
  if (response?.ok) return response;
  if (!element("connection").hidden) throw new Error("the connection is lost");
  throw Object.assign(new Error((await response.json().catch(() => ({}))).error ?? "the server failed"), { status: response.status });
}

async function imageOf(source) {
  const image = Object.assign(new Image(), { src: source });
  return source ? image.decode().then(() => image, () => null) : null;
}

async function fromDisk({ preview, dice }) {
  const script = preview.replace(/\.jpg$/, ".view.js");
  const [view, label] = await Promise.all([preview ? storedView(script) : {}, preview && dice !== null ? storedView(script.replace("previews", ABOUT.labels)) : {}]);
  const image = await imageOf(view.picture ?? preview);
  const size = image && [3 * image.width, 3 * image.height];
  const first = CLASSES.find((it) => it.kind === "lung") ?? CLASSES[0];
  const outlines = { ...(view.outlines?.mask && { [first.name]: view.outlines.mask }), ...view.classes };
  const masks = Object.fromEntries(Object.entries(size ? outlines : {}).map(([name, it]) => [name, inside(polygonsOf(it, size), size)]));
  const note = image ? "" : preview ? MISSING : NO_PREVIEW;
  return { ...view, outlines: { ...view.outlines, ...label.outlines }, image, size, masks, rejected: [], note };
}

async function fromServer({ file }) {
  const query = new URLSearchParams({ file });
  const full = ask(`picture?${query}`).then((it) => it.blob()).then(createImageBitmap).catch((error) => error);
  const study = await (await ask(`study?${query}`)).json();
  const isShown = !((await full) instanceof Error);
  const image = isShown ? await full : await imageOf(study.picture);
  return { ...study, image, note: isShown ? "" : `${image ? "Only the preview can be shown" : "No picture"}: ${(await full).message}` };
}

function load(row) {
  const study = studies.get(row.file) ?? (served ? fromServer : fromDisk)(row);
  studies.delete(row.file);
  studies.set(row.file, study);
  if (studies.size > KEPT) studies.delete(studies.keys().next().value);
  study.catch(() => studies.delete(row.file));
  return study;
}
