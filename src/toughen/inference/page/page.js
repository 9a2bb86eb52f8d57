// Class names and file names are inserted only as text nodes, never as HTML.

const CAMERA_INTERVAL_MS = 250;
const MAX_LISTED_CLASSES = 1000;
const NETWORK_ERROR = "The server cannot be reached. Check that it is running, and try again.";

const getElement = (id) => document.getElementById(id);
const image = getElement("image");
const video = getElement("video");
// Aborted when another input replaces the current one, so that a late response is never shown for the wrong image.
let inputController = new AbortController();

function createElement(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

function formatPercent(fraction) {
  return `${(100 * fraction).toFixed(1)}%`;
}

async function fetchJson(url, options) {
  const response = await fetch(url, options).catch(() => {
    throw new Error(NETWORK_ERROR);
  });
  const content = await response.json().catch(() => null);
  if (!response.ok || content === null) {
    throw new Error(content?.detail ?? `The server returned status ${response.status}.`);
  }
  return content;
}

async function predictImage(blob, signal) {
  const model = await fetchModel();
  const query = new URLSearchParams({ every_face: model.every_face, every_object: model.every_object });
  const rows = await fetchJson(`predict?${query}`, { method: "POST", body: blob, signal });
  signal.throwIfAborted();
  return rows;
}

let cachedModel = null;

async function fetchModel() {
  cachedModel ??= await fetchJson("model");
  return cachedModel;
}

function showClasses({ classes }) {
  const details = getElement("classes");
  const names = classes.slice(0, MAX_LISTED_CLASSES);
  if (classes.length > names.length) names.push("…");
  details.querySelector("summary").textContent = `The model's ${classes.length.toLocaleString()} classes`;
  details.querySelector("ul").replaceChildren(...names.map((name) => createElement("li", "", name)));
  details.hidden = false;
}

function showStatus(text, errorText = "") {
  getElement("status").textContent = text;
  getElement("error").textContent = errorText;
  getElement("error").hidden = !errorText;
}

/** Show `element`, the image or the video, whose content is `width` by `height` pixels, or else `placeholderText`. */
function showPreview(element, width, height, placeholderText = "") {
  image.hidden = element !== image;
  video.hidden = element !== video;
  getElement("preview").hidden = !element;
  getElement("preview").style.setProperty("--aspect-ratio", width / height);
  getElement("placeholder").hidden = Boolean(element);
  getElement("placeholder").textContent = placeholderText;
}

function showPlaceholder(text) {
  showPreview(null, 1, 1, text);
}

function createResult(row, number) {
  const badge = number ? [createElement("span", "badge", number)] : [];
  const title = createElement("h2", "", ...badge, createElement("bdi", "", row.unknown ? "Unknown" : row.label));
  const result = createElement("article", row.unknown ? "unknown" : "", title);
  // Without a face, the nearest classes mean nothing.
  if (row.unknown && row.reason) {
    result.append(createElement("p", "detail", `${row.reason[0].toUpperCase()}${row.reason.slice(1)}.`));
    return result;
  }
  const detail = row.unknown ? "It matches none of the classes. The nearest:" : `${formatPercent(row.confidence)} confident`;
  const items = row.top.map(({ label, confidence }) => {
    const bar = createElement("span", "bar");
    bar.style.setProperty("--fraction", formatPercent(confidence));
    return createElement("li", "", createElement("span", "", label), bar, createElement("span", "", formatPercent(confidence)));
  });
  result.append(createElement("p", "detail", detail), createElement("ol", "", ...items));
  return result;
}

function createBox(row, number, width, height) {
  const [left, top, right, bottom] = row.box;
  const badge = createElement("span", "badge", `${number ?? ""} ${row.unknown ? "Unknown" : row.label}`);
  const box = createElement("div", row.unknown ? "box unknown" : "box", badge);
  box.classList.toggle("at-top", top < 0.1 * height);
  box.style.left = formatPercent(left / width);
  box.style.top = formatPercent(top / height);
  box.style.width = formatPercent((right - left) / width);
  box.style.height = formatPercent((bottom - top) / height);
  return box;
}

/** Show the `rows` of an upright image of `width` by `height` pixels. */
function showRows(rows, width, height) {
  const getNumber = (index) => (rows.length > 1 ? index + 1 : null);
  const boxes = rows.flatMap((row, index) => (row.box ? [createBox(row, getNumber(index), width, height)] : []));
  getElement("results").replaceChildren(...rows.map((row, index) => createResult(row, getNumber(index))));
  getElement("boxes").replaceChildren(...boxes);
}

/** Cancel the current request or camera, clear the result, and return the abort signal of the next input. */
function resetInput() {
  inputController.abort();
  inputController = new AbortController();
  video.srcObject?.getTracks().forEach((track) => track.stop());
  video.srcObject = null;
  getElement("camera-button").textContent = "Use the camera";
  showRows([]);
  return inputController.signal;
}

async function classifyFile(file) {
  if (!file) return;
  const signal = resetInput();
  const name = file.name ?? "Camera photo";
  showStatus(`Classifying ${name}…`);
  URL.revokeObjectURL(image.src);
  image.src = URL.createObjectURL(file);
  // The server reads formats that a browser may not, such as HEIC and TIFF.
  const isDisplayable = await image.decode().then(() => true, () => false);
  if (signal.aborted) return;
  if (isDisplayable) showPreview(image, image.naturalWidth, image.naturalHeight);
  else showPlaceholder("This browser cannot display the file.");
  try {
    showRows(await predictImage(file, signal), image.naturalWidth, image.naturalHeight);
    showStatus(name);
  } catch (error) {
    if (!signal.aborted) showStatus(name, error.message);
  }
}

function captureFrame() {
  const canvas = Object.assign(document.createElement("canvas"), { width: video.videoWidth, height: video.videoHeight });
  canvas.getContext("2d").drawImage(video, 0, 0);
  return new Promise((resolve) => canvas.toBlob(resolve, "image/jpeg", 0.92));
}

async function runCamera() {
  const signal = resetInput();
  showStatus("Waiting for the camera…");
  try {
    const stream = await navigator.mediaDevices.getUserMedia({ video: { facingMode: "environment", width: 1280 } });
    if (signal.aborted) {
      stream.getTracks().forEach((track) => track.stop());
      return;
    }
    video.srcObject = stream;
    await video.play();
  } catch (error) {
    if (signal.aborted) return;
    resetInput();
    showPlaceholder("Drop or paste a photo here");
    showStatus("No photo yet.", `The camera is unavailable (${error.message}). Allow it, or choose a photo.`);
    return;
  }
  getElement("camera-button").textContent = "Take this photo";
  while (!signal.aborted) {
    // A phone's frames change shape when it is rotated.
    const { videoWidth: width, videoHeight: height } = video;
    showPreview(video, width, height);
    try {
      if (!document.hidden) showRows(await predictImage(await captureFrame(), signal), width, height);
      showStatus("Live camera");
    } catch (error) {
      if (signal.aborted) return;
      showRows([]);
      showStatus("Live camera", error.message);
    }
    await new Promise((resolve) => setTimeout(resolve, CAMERA_INTERVAL_MS));
  }
}

getElement("file-button").addEventListener("click", () => getElement("file-input").click());
getElement("camera-button").addEventListener("click", async () => {
  if (video.srcObject) classifyFile(await captureFrame());
  else if (navigator.mediaDevices) runCamera();
  // Browsers offer a live camera only on HTTPS and localhost. Elsewhere a phone opens its camera app.
  else getElement("capture-input").click();
});
for (const input of document.querySelectorAll("input[type=file]")) {
  input.addEventListener("change", () => {
    classifyFile(input.files[0]);
    input.value = "";
  });
}
document.addEventListener("paste", (event) => classifyFile(event.clipboardData.files[0]));
document.addEventListener("dragover", (event) => {
  event.preventDefault();
  document.body.classList.add("dragging");
});
document.addEventListener("dragleave", () => document.body.classList.remove("dragging"));
document.addEventListener("drop", (event) => {
  event.preventDefault();
  document.body.classList.remove("dragging");
  classifyFile(event.dataTransfer.files[0]);
});
fetchModel().then(showClasses, (error) => showStatus("No photo yet.", error.message));
