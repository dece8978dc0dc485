// The page's samples, and their images and cards.

const MAX_SMALL_IMAGE_SIZE = 128;
const REFERENCE_LABELS = { input: "Input", target: "Target" };

const data = JSON.parse(getElement("data").textContent);
const samplesByIndex = new Map(data.samples.map((sample) => [sample.index, sample]));

function formatScores(sample) {
  return Object.entries(sample.scores).map(([key, score]) => `${data.scoreTitles[key]}\u00a0${Number(score.toPrecision(3))}`);
}

function formatEdits(sample) {
  return (sample.edits ?? []).map(({ text, cost }) => `${text} (cost\u00a0${cost})`);
}

function isSmallImage(sample) {
  return Math.max(...sample.size) <= MAX_SMALL_IMAGE_SIZE;
}

/** Create a container with the sample's aspect ratio, which therefore has its size before `url` is decoded. */
function createImageContainer(sample, url, alt) {
  const image = createElement("img", { src: url, alt, className: isSmallImage(sample) ? "pixelated" : "" });
  const container = createElement("div", { className: "image-container" }, image);
  container.style.aspectRatio = sample.size.join("/");
  return container;
}

function createSampleImage(sample) {
  if (!sample.image) {
    return createElement("div", { className: "placeholder muted" }, "Image omitted to limit the file size");
  }
  const alt = `Sample ${sample.label}` + (sample.prompt ? ` for the prompt “${sample.prompt}”` : "");
  return createImageContainer(sample, sample.image, alt);
}

/** Create the heatmap over a greyscale copy of the image, so that all colour belongs to the heatmap. */
function createHeatmapImage(sample, url) {
  const container = createImageContainer(sample, sample.image, `Greyscale copy of ${sample.label}`);
  container.classList.add("heatmap");
  container.append(createElement("img", { src: url, alt: `Heatmap of ${sample.label}` }));
  return container;
}

function createPairedImage(sample) {
  return createImageContainer(sample, sample.pairedImage.url, `${sample.pairedImage.caption}, paired with ${sample.label}`);
}

function createFigure(image, ...captionChildren) {
  return createElement("figure", {}, image, createElement("figcaption", { className: "muted" }, ...captionChildren));
}

function hasReferences(sample) {
  return Boolean(sample.input || sample.target);
}

/** Create the labelled figure of the sample's "input" or "target", or null if it has none. */
function createReferenceFigure(sample, role) {
  if (!sample[role]) return null;
  const container = createImageContainer(sample, sample[role].url, `${REFERENCE_LABELS[role]} of ${sample.label}`);
  if (sample[role].isEnlarged) container.firstChild.classList.add("pixelated");
  return createFigure(container, REFERENCE_LABELS[role]);
}

/** Create a card's images, which are labelled if the sample has references. `sharedRoles` are shown elsewhere. */
function createCardImages(sample, heatmapUrl, sharedRoles) {
  const addLabel = (image, label) => (hasReferences(sample) ? createFigure(image, label) : image);
  const createOwnReference = (role) => !sharedRoles.includes(role) && createReferenceFigure(sample, role);
  return [
    createOwnReference("input"),
    addLabel(createSampleImage(sample), "Output"),
    createOwnReference("target"),
    heatmapUrl && addLabel(createHeatmapImage(sample, heatmapUrl), "Heatmap"),
    sample.pairedImage && addLabel(createPairedImage(sample), "Match"),
  ];
}

/** Create a link that opens the sample. A compact card has no scores or edits. */
function createCard(sample, { heatmapUrl = null, isCompact = false, sharedRoles = [] } = {}) {
  const images = createCardImages(sample, heatmapUrl, sharedRoles);
  const scores = isCompact ? [] : formatScores(sample);
  const card = createElement(
    "a",
    { className: "card", href: "#" + deriveState({ open: sample.index }) },
    createElement("div", { className: "image-row" }, ...images),
    sample.model && createElement("b", {}, sample.model),
    createElement("div", { className: "muted" }, [sample.label, ...scores].join(" · ")),
    // In a comparison, the row's heading has the prompt.
    !sample.model && createElement("div", { className: "prompt", dir: "auto" }, sample.prompt),
    !isCompact && createElement("div", { className: "error" }, sample.note ?? formatEdits(sample).join(", ")),
  );
  card.dataset.index = sample.index;
  return card;
}

function findCard(container, sample) {
  return container.querySelector(`.card[data-index="${sample.index}"]`);
}
