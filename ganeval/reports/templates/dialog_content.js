// The figures and the details of the sample in the dialog.

// A figure is upscaled by at most MAX_FIGURE_SCALE, or to SMALL_FIGURE_WIDTH if that is larger.
const MAX_FIGURE_SCALE = 2;
const SMALL_FIGURE_WIDTH = 512;

function createHeatmapFigure(sample, metricName) {
  const colourBar = createElement("span", { className: "colour-bar" });
  return createFigure(
    createHeatmapImage(sample, sample.heatmaps[metricName]),
    createElement("div", { className: "colour-scale" }, "0", colourBar, "1"),
    `${metricName.toUpperCase()}: ${data.heatmapLabels[metricName]}`,
  );
}

function createFigures(sample) {
  const image = createSampleImage(sample);
  if (sample.image && isLayerVisible("boxes")) image.append(createBoxLayer(sample));
  const outputFigure = createFigure(image, hasReferences(sample) && "Output, ", `${sample.size.join(" × ")} px`);
  const figures = [createReferenceFigure(sample, "input"), outputFigure, createReferenceFigure(sample, "target")];
  if (isLayerVisible("heat")) {
    figures.push(...Object.keys(sample.heatmaps ?? {}).map((metricName) => createHeatmapFigure(sample, metricName)));
  }
  if (sample.pairedImage) {
    figures.push(createFigure(createPairedImage(sample), `Paired image: ${sample.pairedImage.caption}`));
  }
  return figures.filter(Boolean);
}

/** Return a CSS expression for the largest width at which all figures fit their container, in the best number of columns. */
function buildFigureWidth(sample, figureCount, maxColumnCount) {
  const [width, height] = sample.size;
  const gridWidths = [];
  for (let columnCount = 1; columnCount <= maxColumnCount; columnCount++) {
    const rowCount = Math.ceil(figureCount / columnCount);
    const columnLimit = `100cqw / ${columnCount} - var(--gap)`;
    const rowLimit = `(100cqh / ${rowCount} - var(--caption-height)) * ${width / height}`;
    gridWidths.push(`min(${columnLimit}, ${rowLimit})`);
  }
  const maxWidth = Math.max(MAX_FIGURE_SCALE * width, SMALL_FIGURE_WIDTH);
  return `min(max(${gridWidths.join(", ")}), ${maxWidth}px)`;
}

/** Create a titled list, or null if it is empty. An item is a string or an `li` element. */
function createList(title, items, className = "") {
  if (!items?.length) return null;
  const listItems = items.map((item) => (typeof item === "string" ? createElement("li", {}, item) : item));
  return createElement("div", {}, createElement("h3", {}, title), createElement("ul", { className }, ...listItems));
}

function createDetectionItem(sample, detection) {
  const item = createElement("li", { className: detection.box ? "box-key" : "" }, detection.label);
  return setBoxColour(item, sample, detection);
}

function createDetails(sample) {
  const errors = [sample.note, ...(sample.faults ?? [])].filter(Boolean);
  const sections = [
    createElement("p", { className: "muted" }, formatScores(sample).join(" · ")),
    ...errors.map((text) => createElement("p", { className: "error" }, text)),
    createList("Edits to match the prompt", formatEdits(sample), "error"),
    createList("Detections", sample.detections?.map((detection) => createDetectionItem(sample, detection))),
    ...(sample.lists ?? []).map(([title, items]) => createList(title, items)),
    createList("Metadata", sample.metadata?.map(([name, value]) => `${name}: ${value}`)),
  ];
  return sections.filter(Boolean);
}

function renderDialogContent(sample) {
  const figures = createFigures(sample);
  getElement("dialog-title").textContent = sample.model ? `${sample.model} · ${sample.label}` : sample.label;
  getElement("dialog-prompt").textContent = sample.prompt ?? "";
  // Four figures would often wrap as three and one.
  const hasTwoColumns = hasReferences(sample) && figures.length === 4;
  const figureWidth = buildFigureWidth(sample, figures.length, hasTwoColumns ? 2 : figures.length);
  getElement("dialog-figures").classList.toggle("two-columns", hasTwoColumns);
  getElement("dialog-figures").classList.toggle("has-references", hasReferences(sample));
  getElement("dialog-figures").style.setProperty("--fitted-width", figureWidth);
  getElement("dialog-figures").replaceChildren(...figures);
  getElement("sample-details").replaceChildren(...createDetails(sample));
}
