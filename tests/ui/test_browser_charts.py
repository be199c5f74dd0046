"""Charts of any numbers at all."""

from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from playwright.sync_api import expect

from tests.ui.support import arrive, figure, refresh

# Draws a chart, and gives the labels of its vertical axis and how much of it has the line's colour.
DRAW = """async ({values, options}) => {
    const {chart, clearCharts, sparkline} = await import("./charts.js");
    const labels = [];
    const context = CanvasRenderingContext2D.prototype;
    const write = context.fillText;
    context.fillText = function (text, ...rest) {
        if (this.textAlign === "right") labels.push(text);
        write.call(this, text, ...rest);
    };
    clearCharts();
    const points = values.map((value, step) => [step, value]);
    const series = [{label: "a", colour: "#ff0000", points}];
    const drawn = chart({title: "Any", series, ...options});
    document.querySelector("main").replaceChildren(drawn ?? "", sparkline(values));
    while (!document.querySelector(".spark canvas")) await new Promise(requestAnimationFrame);
    context.fillText = write;
    if (!drawn) return null;
    const canvas = drawn.querySelector("canvas");
    const {data} = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    let red = 0;
    for (let at = 0; at < data.length; at += 4) red += data[at] > 200 && data[at + 1] < 99;
    return {labels, red};
}"""

numbers = st.floats(allow_nan=False, allow_infinity=False)
lengths = st.integers(1, 30)


@st.composite
def nearly_constant(draw):
    level, width = draw(st.floats(-1e300, 1e300)), 10.0 ** draw(st.integers(-17, -1))
    return [level * (1 + width * each) for each in draw(st.lists(st.floats(-1, 1), min_size=2))]


SERIES = st.one_of(
    st.builds(lambda value, length: [value] * length, numbers, lengths),
    nearly_constant(),
    st.lists(st.floats(1e15, allow_infinity=False) | st.floats(-1.7e308, -1e15), min_size=1),
    st.lists(numbers | st.none()),
    st.lists(numbers, min_size=1, max_size=1),
)
OPTIONS = st.sampled_from([{}, {"smoothing": 0.8}, {"bars": True}, {"around": [0]}])


def test_any_series_is_drawn_with_ticks_that_can_be_told_apart(page, run):
    page.goto(f"{run.url}/steps")
    arrive(page, "Steps")
    page.evaluate("Object.defineProperty(document, 'hidden', {value: true})")

    @settings(
        max_examples=80, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck)
    )
    @given(SERIES, OPTIONS)
    @example([1.0000000311, 0.9999999402, 1.0], {})
    @example([1.7976931348623157e308, -1.7976931348623157e308], {})
    @example([1.7976931348623157e308] * 2, {"bars": True})
    @example([5e-324, 0.0], {})
    @example([0.0], {})
    @example([None], {})
    @example([], {})
    def check(values, options):
        drawn = page.evaluate(DRAW, {"values": values, "options": options})
        shown = [v for v in values if v is not None and (v > 0 or "bars" not in options)]
        if not shown:
            assert drawn is None
            return
        labels = list(dict.fromkeys(drawn["labels"]))
        assert 2 <= len(labels) <= 7 and len(drawn["labels"]) % len(labels) == 0
        assert max(map(len, labels)) <= 14 and not any("N" in each for each in labels)
        # A bar that is lower than this has no height to show.
        assert drawn["red"] or ("bars" in options and max(shown) < 1e-300)

    check()


def test_more_curves_draws_a_nearly_constant_one_and_outlasts_an_update(page, run):
    for step, ratio in enumerate((1.0000000311, 0.9999999402, 1.0000000107), 1):
        run.steps([step], importance_ratio_trimmed=ratio, late_calls=0)
    page.goto(run.url)
    page.get_by_text("More curves").click()
    ratio = figure(page, "importance_ratio_trimmed")
    expect(ratio.locator("canvas")).to_be_visible()
    expect(page.locator(".zeros")).to_have_text("These were 0 at every step: late_calls.")
    run.steps([4], importance_ratio_trimmed=1.0)
    refresh(page)
    expect(page.locator("dl.facts")).to_contain_text("4 updates")
    expect(ratio.locator("canvas")).to_be_visible()
    for zoom in ("from=-1e300&to=1e300", "from=2&to=2.0000000001"):
        page.goto(f"{run.url}?{zoom}")
        page.reload()
        expect(figure(page, "Training reward").locator("canvas")).to_be_visible()
