// The comparison page's rows, each of which has one sample of every model.

const rows = [];
const dialog = new SampleDialog((sample) => findCard(getElement("rows"), sample));

/** Return the URL of the heatmap of the metric that ranks image-to-image rows, or else of any metric. */
function selectHeatmap({ heatmaps = {} }) {
  return data.isImageToImage ? (heatmaps[data.rankingMetric] ?? Object.values(heatmaps)[0]) : null;
}

function createRow(samples, rowIndex) {
  const sharedRoles = data.sharedRoles[rowIndex];
  const sharedFigures = sharedRoles.map((role) => createReferenceFigure(samples[0], role)).filter(Boolean);
  // Only the first sample embeds the shared references, but the dialog shows them for each model.
  for (const sample of samples) {
    for (const role of sharedRoles) sample[role] = samples[0][role];
  }
  const cards = samples.map((sample) => createCard(sample, { heatmapUrl: selectHeatmap(sample), sharedRoles }));
  const sharedCell = sharedFigures.length > 0 && createElement("div", { className: "image-row" }, ...sharedFigures);
  const element = createElement(
    "section",
    { className: "side-by-side" },
    createElement("h3", { dir: "auto" }, samples[0].prompt),
    createElement("div", { className: "model-cards" }, sharedCell, ...cards),
  );
  return { samples, element };
}

function renderRowCount(visibleCount) {
  const omittedCount = data.totalRowCount - rows.length;
  const order = data.rankingMetric ? `the worst ${data.scoreTitles[data.rankingMetric]}` : "the largest score differences";
  let status = `${visibleCount} of ${data.totalRowCount} rows, with ${order} first.`;
  status += visibleCount ? " Select an image to enlarge it." : " The search matches whole words.";
  if (omittedCount) status += ` ${omittedCount} more exceed this page's size limit.`;
  getElement("row-count").textContent = status;
}

function renderPage() {
  const matchesSample = createSampleMatcher(state.get("search"));
  for (const row of rows) row.element.hidden = !row.samples.some(matchesSample);
  const visibleRows = rows.filter((row) => !row.element.hidden);
  renderSharedControls();
  renderRowCount(visibleRows.length);
  dialog.render(visibleRows.flatMap((row) => row.samples));
}

function handleCardClick(event) {
  const card = findClickedLink(event);
  if (!card) return;
  event.preventDefault();
  updateState({ open: card.dataset.index });
}

for (let start = 0; start < data.samples.length; start += data.modelCount) {
  rows.push(createRow(data.samples.slice(start, start + data.modelCount), rows.length));
}
getElement("rows").append(...rows.map((row) => row.element));
getElement("rows").onclick = handleCardClick;
bindSharedControls();
subscribeToState(renderPage);
if (state.has("search")) getElement("sample-browser").scrollIntoView();
