// A chart's vertical axis. uPlot is given only places from 0 to 1 on it, because its own search
// for ticks never ends on values that are almost equal, and fails on very large or small ones.

const INTERVALS = 4;
const SMALLEST = 1e-300;
// Values that differ by less than this share of their size are a flat line, on an axis from 0.
const ROUNDING = 1e-3;
const SLACK = 1e-9;
// A value this close to a tick, in steps, needs no further tick beyond it.
const NEAR = 0.01;

/**
 * The `ticks` that span some values, and the `place` of any value among them.
 * `areCounts` keeps the ticks whole even from 0 to 1.
 */
export function axisFor(values, areCounts = false) {
  let low = values.reduce((least, value) => Math.min(least, value), Infinity);
  let high = values.reduce((most, value) => Math.max(most, value), -Infinity);
  if (!values.length || Math.max(-low, high) < SMALLEST) [low, high] = [0, 1];
  // In this unit no sum or difference can overflow.
  const size = Math.max(-low, high);
  const unit = 10 ** Math.floor(Math.log10(size));
  const isFlat = high / unit - low / unit < (ROUNDING * size) / unit;
  const from = (isFlat ? Math.min(low, 0) : low) / unit;
  const to = (isFlat ? Math.max(high, 0) : high) / unit;
  const whole = areCounts || (values.every(Number.isInteger) && size > 1);
  const step = roundStep(Math.max((to - from) / INTERVALS, whole ? 1 / unit : 0), whole);
  const first = Math.floor(from / step + NEAR);
  const last = Math.ceil(to / step - NEAR);
  const ticks = Array.from({ length: last - first + 1 }, (_, n) => (first + n) * step * unit);
  return {
    ticks: ticks.filter(Number.isFinite),
    place: (value) => (value / unit / step - first) / (last - first),
  };
}

function roundStep(least, whole) {
  const power = 10 ** Math.floor(Math.log10(least));
  const multiples = whole ? [1, 2, 5, 10] : [1, 2, 2.5, 5, 10];
  return power * multiples.find((each) => each * power >= least * (1 - SLACK));
}

/** With as many digits as it takes to tell a tick from its neighbours. */
export function tickLabel(value) {
  const round = Number(value.toPrecision(8)) || 0;
  const size = Math.abs(round);
  const notation = size < 1e4 ? "standard" : "compact";
  const text =
    size && (size < 1e-4 || size >= 1e15)
      ? round.toExponential().replace("+", "")
      : round.toLocaleString("en", { notation, maximumSignificantDigits: 8 });
  return text.replaceAll("-", "−");
}
