// Draw bounding boxes, with labels that stay inside the image and do not overlap.

// Light colours, on which black text is legible.
const BOX_COLOURS = ["#00e5ff", "#ffd54f", "#ff8ad8", "#9cff57", "#ffab70", "#b9b0ff"];

const boxLayerObserver = new ResizeObserver((entries) => entries.forEach((entry) => positionLabels(entry.target)));

function listBoxedDetections(sample) {
  return (sample.detections ?? []).filter((detection) => detection.box);
}

/** Give `element` the colour that identifies the detection's box. */
function setBoxColour(element, sample, detection) {
  element.style.setProperty("--box-colour", BOX_COLOURS[sample.detections.indexOf(detection) % BOX_COLOURS.length]);
  return element;
}

function createBox([left, top, right, bottom]) {
  const box = createElement("div", { className: "box" });
  Object.assign(box.style, { left: `${left}%`, top: `${top}%`, width: `${right - left}%`, height: `${bottom - top}%` });
  return box;
}

/** Create the layer of the sample's boxes. Only the latest layer's labels follow changes of its size. */
function createBoxLayer(sample) {
  const boxes = [];
  const labels = [];
  for (const detection of listBoxedDetections(sample)) {
    boxes.push(setBoxColour(createBox(detection.box), sample, detection));
    labels.push(setBoxColour(createElement("span", { className: "box-label" }, detection.label), sample, detection));
  }
  const layer = createElement("div", { className: "box-layer" }, ...boxes, ...labels);
  boxLayerObserver.disconnect();
  boxLayerObserver.observe(layer);
  return layer;
}

/** List the rectangles inside `bounds` at which a label touches its box, in order of preference. */
function listLabelRectangles({ width, height }, box, bounds) {
  const tops = [box.top - height, box.top, box.bottom, box.bottom - height];
  for (let top = box.top + height; top < box.bottom; top += height) tops.push(top);

  const rectangles = [];
  for (const top of tops) {
    for (const left of [box.left, box.right - width]) {
      const clampedLeft = Math.max(bounds.left, Math.min(left, bounds.right - width));
      const clampedTop = Math.max(bounds.top, Math.min(top, bounds.bottom - height));
      rectangles.push(new DOMRect(clampedLeft, clampedTop, width, height));
    }
  }
  return height <= bounds.height ? rectangles : [];
}

function doRectanglesOverlap(first, second) {
  return first.left < second.right && second.left < first.right && first.top < second.bottom && second.top < first.bottom;
}

/** Move each label to a free position. A label that has none is hidden, and appears only in the list of detections. */
function positionLabels(layer) {
  const bounds = layer.getBoundingClientRect();
  const boxes = [...layer.querySelectorAll(".box")].map((box) => box.getBoundingClientRect());
  const occupiedRectangles = [];
  const isFree = (rectangle) => !occupiedRectangles.some((occupied) => doRectanglesOverlap(rectangle, occupied));

  for (const [index, label] of layer.querySelectorAll(".box-label").entries()) {
    const rectangle = listLabelRectangles(label.getBoundingClientRect(), boxes[index], bounds).find(isFree);
    label.style.visibility = rectangle ? "" : "hidden";
    if (!rectangle) continue;
    label.style.left = `${rectangle.left - bounds.left}px`;
    label.style.top = `${rectangle.top - bounds.top}px`;
    occupiedRectangles.push(rectangle);
  }
}
