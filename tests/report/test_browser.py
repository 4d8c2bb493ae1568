"""The page in a real browser, made from a run in which every text is markup."""

import shutil

import pytest

from raytune_ft.report.page import write_report
from tests.report.runs import Folder, answered, steps

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")
MARKUP = (
    "$\\no{$</text></svg></title></style>\"'><script>window.ran=1</script><img src=absent.png onerror=window.ran=1>"
    "{{7*7}}漢" + "W" * 200
)


@pytest.fixture(scope="module")
def page_file(tmp_path_factory):
    run = Folder(tmp_path_factory.mktemp("run"), name=MARKUP, model=MARKUP)
    said = {"text": MARKUP + "\ud800\x00", "cut": True}
    run.driving_stage(
        MARKUP,
        "grpo",
        "mute",
        "copying",
        log=steps(4, **{f"rewards/{MARKUP}/mean": 1.0, "rewards/b/mean": 0.0}),
        result={"warnings": [MARKUP], "files": {MARKUP: MARKUP}},
        settings={"rewards": {MARKUP: {"weight": 1}}, "train": {MARKUP: 1, "hub_token": "private-token"}},
        answers={"held_out": True, "prompts": [MARKUP * 4], "before": [said], "after": [said], "expected": [said]},
        samples=[{"step": 1, "prompt": MARKUP, "answers": [{"completion": MARKUP, "rewards": {MARKUP: None}}]}],
    )
    rows = [row | {"prompt": MARKUP, "labels": {"queue": [MARKUP, "b"]}} for row in answered([MARKUP], [MARKUP + "!"])]
    run.scored_stage("scored", before=rows, after=rows)
    run.stage("broken", MARKUP, progress={"state": "failed", "error": MARKUP})
    run.sweep(MARKUP, [({MARKUP: MARKUP}, "done", 1.0, MARKUP), ({MARKUP: "$x^$"}, "done", 2.0, None)])
    return write_report(run.path)


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture(scope="module")
def opened(browser, page_file):
    """Without the page's content policy, so that the escaping has to hold by itself."""
    page, requests = browser.new_context(bypass_csp=True, offline=True).new_page(), []
    page.set_default_timeout(120_000)
    page.on("request", lambda request: requests.append(request.url))
    page.goto(page_file.as_uri())
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    return page, requests


def test_text_stays_text_and_nothing_is_fetched(opened, page_file):
    page, requests = opened
    assert requests == [page_file.as_uri()]
    assert page.evaluate("window.ran") is None and page.locator("script, img, iframe").count() == 0
    for part in (
        "h1",
        ".failure",
        ".notice li",
        "#stages",
        ".matrix",
        "#task .answer",
        "#sweep",
        "#paths",
        "#curves",
        ".answer",
        "#files",
    ):
        assert MARKUP in page.locator(part).first.text_content()
    assert "$x^$" in page.locator("#sweep svg text").all_text_contents()
    assert "private-token" not in page_file.read_text()


@pytest.mark.parametrize("width", [320, 700, 1280])
def test_nothing_overflows_sideways(opened, width):
    page, _ = opened
    page.set_viewport_size({"width": width, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == width
    boxes = page.evaluate("[...document.querySelectorAll('svg')].map(each => each.getBoundingClientRect().width)")
    assert len(boxes) > 10 and min(boxes) > 240


def test_charts_follow_the_dark_scheme(opened):
    page, _ = opened
    fills = {}
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        fills[scheme] = page.evaluate("getComputedStyle(document.querySelector('svg text')).fill")
    assert fills == {"light": "rgb(92, 102, 117)", "dark": "rgb(154, 164, 180)"}
