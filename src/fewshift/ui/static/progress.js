// The progress panel: accuracy estimate, learning curve and recommendation.

import { formatCount, getById, showNotice } from "./dom.js";

const NEW_CLASS_WARNING = "Some images may be of a new class. Under Images, change “Any guess” to see them.";

function setChildTexts(parent, ...texts) {
  texts.forEach((text, index) => (parent.children[index].textContent = text));
}

export function showProgress({ progress, clusters }) {
  if (!progress) return setChildTexts(getById("figure"), "…", "Estimating", "");
  const { figure, caption, basis, warnings, curve, verdict, reason } = progress;
  setChildTexts(getById("figure"), figure, caption, basis);
  const lines = [...warnings, ...(clusters.some((cluster) => cluster.isLikely) ? [NEW_CLASS_WARNING] : [])];
  const onclick = () => showNotice(lines.join(" ")); // a small screen shows only the start
  Object.assign(getById("warnings"), { textContent: lines.join(" "), hidden: !lines.length, onclick });
  setChildTexts(getById("advice"), verdict, reason);
  drawLearningCurve(curve);
}

function drawLearningCurve(curve) {
  const [first, last] = [curve[0], curve.at(-1)];
  getById("growth").classList.toggle("empty", curve.length < 2);
  if (curve.length < 2) return;
  const minAccuracy = Math.min(...curve.map((point) => point.low), 0.8);
  const scaleX = (point) => (100 * (point.labels - first.labels)) / (last.labels - first.labels);
  const scaleY = (proportion) => (100 * (1 - proportion)) / (1 - minAccuracy);
  const formatPoints = (field) => curve.map((point) => `${scaleX(point)},${scaleY(point[field])}`);
  const [intervalPolygon, polyline] = getById("growth").querySelector("svg").children;
  intervalPolygon.setAttribute("points", [...formatPoints("high"), ...formatPoints("low").reverse()].join(" "));
  polyline.setAttribute("points", formatPoints("value").join(" "));
  setChildTexts(
    getById("growth").lastElementChild,
    formatCount(first.labels, "label"),
    formatCount(last.labels, "label"),
  );
}
