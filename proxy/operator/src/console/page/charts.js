// Two small charts.

import { h } from "./dom.js";
import { count, span } from "./format.js";

/** @param {[number, number][]} samples Times in seconds, each with a count. */
export function growth(samples) {
  const [first, last] = [samples[0] ?? [0, 0], samples.at(-1) ?? [0, 0]];
  const [change, seconds] = [last[1] - first[1], last[0] - first[0]];
  const counts = samples.map(([, stuck]) => stuck);
  // A change of one or two must not look like a flood.
  const [least, range] = [Math.min(...counts), Math.max(20, Math.max(...counts) - Math.min(...counts))];
  const points = samples.map(([at, stuck]) => `${((at - first[0]) / seconds) * 120} ${24 - ((stuck - least) / range) * 21}`);
  const line = seconds ? `M${points.join("L")}` : "M0 24L120 24";
  const words = !seconds ? "measuring" : change ? `${change > 0 ? "+" : "−"}${count(Math.abs(change))} in ${span(seconds)}` : "steady";
  const chart = h(
    "svg",
    { viewBox: "0 0 120 28", preserveAspectRatio: "none", "aria-hidden": "true" },
    h("path.area", { d: `${line}V28H0Z` }),
    h("path.line", { d: line }),
  );
  return h(`div.growth.${change > 0 ? "bad" : change < 0 ? "good" : "quiet"}`, {}, chart, h("small", {}, words));
}

/**
 * @param {number[]} buckets
 * @param {(bucket: number) => string} describe
 */
export function timeline(buckets, describe) {
  const most = Math.max(...buckets);
  const bars = buckets.flatMap((inBucket, index) => {
    const height = Math.max(3, (inBucket / most) * 32);
    return inBucket ? [h("rect", { x: index + 0.1, y: 32 - height, width: 0.8, height }, h("title", {}, describe(index)))] : [];
  });
  return h("svg.timeline", { viewBox: `0 0 ${buckets.length} 32`, preserveAspectRatio: "none", "aria-hidden": "true" }, bars);
}
