// Open and close the dialog, and move between samples. Its controls are never hidden or disabled while it is open,
// since a focused control would lose the keyboard focus.

const STEP_BY_KEY = { ArrowLeft: -1, ArrowRight: 1 };

class SampleDialog {
  #element = getElement("dialog");
  #revealCard;
  #sample = null;
  #sequence = [];
  #isBackdropPressed = false;

  /** `revealCard(sample)` returns the card to focus when the dialog closes, or null if the sample has none. */
  constructor(revealCard) {
    this.#revealCard = revealCard;
    getElement("box-toggle").hidden = !data.samples.some((sample) => listBoxedDetections(sample).length);
    getElement("previous").onclick = () => this.#openAdjacentSample(-1);
    getElement("next").onclick = () => this.#openAdjacentSample(1);
    getElement("close").onclick = () => this.#requestClose();
    this.#element.oncancel = () => this.#requestClose();
    this.#element.onpointerdown = (event) => (this.#isBackdropPressed = event.target === this.#element);
    this.#element.onclick = (event) => this.#handleClick(event);
    document.addEventListener("keydown", (event) => this.#handleKeyDown(event));
  }

  /** Show the sample that the state names, if any. Previous and Next move through `sequence`. */
  render(sequence) {
    const previousSample = this.#sample;
    this.#sample = state.has("open") ? samplesByIndex.get(Number(state.get("open"))) : null;
    this.#sequence = sequence;
    if (!this.#sample) {
      this.#element.close();
      if (previousSample) this.#focusCard(previousSample);
      return;
    }
    renderDialogContent(this.#sample);
    this.#renderNavigation();
    if (!this.#element.open) this.#element.showModal();
    if (this.#sample !== previousSample) getElement("dialog-body").scrollTop = 0;
  }

  #renderNavigation() {
    // The index is -1 if a URL opens a sample that its search excludes.
    const index = this.#sequence.indexOf(this.#sample);
    getElement("dialog-counter").textContent = index < 0 ? "" : `${index + 1} of ${this.#sequence.length}`;
    getElement("previous").setAttribute("aria-disabled", !this.#getAdjacentSample(-1));
    getElement("next").setAttribute("aria-disabled", !this.#getAdjacentSample(1));
  }

  #getAdjacentSample(step) {
    return this.#sequence[this.#sequence.indexOf(this.#sample) + step];
  }

  #openAdjacentSample(step) {
    const sample = this.#getAdjacentSample(step);
    if (sample) updateState({ open: sample.index }, { replaceHistory: true });
  }

  #requestClose() {
    updateState({ open: null });
  }

  #focusCard(sample) {
    const card = this.#revealCard(sample);
    card?.focus({ preventScroll: true });
    card?.scrollIntoView({ block: "nearest" });
  }

  #handleClick(event) {
    // The frame covers the dialog, so only the backdrop has the dialog as its target. The conditions exclude a text
    // selection that ends on the backdrop, and the second click of a double click on a card.
    if (event.target === this.#element && this.#isBackdropPressed && event.detail < 2) this.#requestClose();
  }

  #handleKeyDown(event) {
    const isBrowserShortcut = event.altKey || event.ctrlKey || event.metaKey;
    if (!this.#sample || isBrowserShortcut || !(event.key in STEP_BY_KEY)) return;
    event.preventDefault();
    this.#openAdjacentSample(STEP_BY_KEY[event.key]);
  }
}
