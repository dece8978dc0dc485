// The report page's gallery, and the cards of its findings.

const CARD_BATCH_SIZE = 60;
const CARDS_PER_FINDING = 6;

const selections = new Map(Object.entries(data.selections));
const defaultSort = getElement("sort").options[0].value;
const dialog = new SampleDialog(revealCard);

let gallerySamples = [];
let galleryState = null; // The serialised parameters for which the gallery was last rendered.
let sourceFinding = null; // The container of a finding's cards, if one of them opened the dialog.

// Samples

function getSelectionSamples(selection) {
  return selection.indices.map((index) => samplesByIndex.get(index));
}

/** Return the samples of a finding's container. Those with a paired image come first. */
function getFindingSamples(container) {
  const samples = getSelectionSamples(selections.get(container.dataset.selection));
  return samples.sort((first, second) => !first.pairedImage - !second.pairedImage);
}

function filterSamples() {
  const selection = selections.get(state.get("show"));
  const samples = selection ? getSelectionSamples(selection) : data.samples;
  return samples.filter(createSampleMatcher(state.get("search")));
}

function sortSamples(samples) {
  const sort = state.get("sort") ?? defaultSort;
  const sign = sort.startsWith("-") ? -1 : 1;
  function getSortKey(sample) {
    if (sort === "order") return sample.index;
    const score = sample.scores[sort.slice(1)];
    // Samples without a score come last in both directions.
    return score === undefined ? Number.MAX_VALUE / 2 : sign * score;
  }
  return samples.sort((first, second) => getSortKey(first) - getSortKey(second));
}

/** Return the URL of a heatmap, preferably that of the metric by which the samples are sorted. */
function selectHeatmap({ heatmaps = {} }) {
  return heatmaps[state.get("sort")?.slice(1)] ?? heatmaps[defaultSort.slice(1)] ?? Object.values(heatmaps)[0];
}

// Rendering

function appendCardBatch() {
  const start = getElement("gallery").children.length;
  const end = start + CARD_BATCH_SIZE;
  for (const sample of gallerySamples.slice(start, end)) {
    getElement("gallery").append(createCard(sample, { heatmapUrl: selectHeatmap(sample) }));
  }
  getElement("show-more").hidden = end >= gallerySamples.length;
}

/** Return the sample's card in the finding that opened the dialog, or else in the gallery, which may have to grow. */
function revealCard(sample) {
  const findingCard = sourceFinding && findCard(sourceFinding, sample);
  sourceFinding = null;
  if (findingCard) return findingCard;
  const index = gallerySamples.indexOf(sample);
  while (getElement("gallery").children.length <= index) appendCardBatch();
  return findCard(getElement("gallery"), sample);
}

function renderControls() {
  const name = state.get("show");
  const selection = selections.get(name);
  const linkedOption = getElement("linked-option");
  const hasOption = [...getElement("filter").options].some((option) => option !== linkedOption && option.value === name);
  // The selection of a table row has no permanent option, so it is shown in this spare one.
  if (selection && !hasOption) Object.assign(linkedOption, { hidden: false, value: name, textContent: selection.title });
  else Object.assign(linkedOption, { hidden: true, value: "-", textContent: "" });

  getElement("filter").value = selection ? name : "";
  getElement("sort").value = state.get("sort") ?? defaultSort;
}

function renderGallery() {
  gallerySamples = sortSamples(filterSamples());
  const selection = selections.get(state.get("show"));
  const omittedCount = selection ? selection.totalCount - selection.indices.length : data.totalCount - data.samples.length;
  let status = `${gallerySamples.length} of ${data.totalCount} samples.`;
  status += gallerySamples.length ? " Select one to enlarge it." : " The search matches whole words.";
  if (omittedCount) status += ` ${omittedCount} more exceed this page's size limit, and are in samples.csv.`;
  getElement("sample-count").textContent = status;
  getElement("gallery").replaceChildren();
  appendCardBatch();
}

function renderFindingCards() {
  for (const container of document.querySelectorAll("[data-selection]")) {
    const showHeatmaps = "showHeatmaps" in container.dataset;
    for (const sample of getFindingSamples(container).slice(0, CARDS_PER_FINDING)) {
      container.append(createCard(sample, showHeatmaps ? { heatmapUrl: selectHeatmap(sample) } : { isCompact: true }));
    }
  }
}

function renderPage() {
  const newGalleryState = String(deriveState({ open: null, heat: null, boxes: null }));
  if (newGalleryState !== galleryState) {
    galleryState = newGalleryState;
    renderControls();
    renderGallery();
  }
  renderSharedControls();
  document.body.classList.toggle("heatmaps-hidden", !isLayerVisible("heat"));
  dialog.render(sourceFinding ? getFindingSamples(sourceFinding) : gallerySamples);
}

// Events

function handleLinkClick(event) {
  const link = findClickedLink(event);
  if (!link) return;
  event.preventDefault();
  if (link.dataset.index) {
    // A card inside a finding also selects that finding's samples.
    sourceFinding = link.closest("[data-selection]");
    const selectionChanges = sourceFinding && { show: sourceFinding.dataset.selection, search: null };
    updateState({ open: link.dataset.index, ...selectionChanges });
    return;
  }
  updateState({ show: parseFragment(link.getAttribute("href")).get("show"), search: null });
  getElement("samples").scrollIntoView();
  getElement("samples").focus({ preventScroll: true });
}

/** Append cards, and focus the first of them. Otherwise the browser may scroll past them, to follow the button. */
function showMoreCards() {
  const firstNewIndex = getElement("gallery").children.length;
  appendCardBatch();
  getElement("gallery").children[firstNewIndex].focus();
}

document.addEventListener("click", handleLinkClick);
getElement("filter").onchange = (event) => updateState({ show: event.target.value });
getElement("sort").onchange = (event) => updateState({ sort: event.target.value });
getElement("show-more").onclick = showMoreCards;
bindSharedControls();

document.body.classList.toggle("small-images", data.samples.every(isSmallImage));
document.body.classList.toggle("image-to-image", data.samples.some(hasReferences));
renderFindingCards();
subscribeToState(renderPage);
if (state.has("show") || state.has("search") || state.has("sort")) getElement("samples").scrollIntoView();
