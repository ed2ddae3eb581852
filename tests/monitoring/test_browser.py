"""The dashboard in Chromium, under a policy that allows nothing inline and no other host."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.contrib.staticfiles.handlers import StaticFilesHandler
from django.core.handlers.wsgi import WSGIHandler
from django.core.servers.basehttp import ThreadedWSGIServer
from django.test.testcases import QuietWSGIRequestHandler
from playwright.sync_api import sync_playwright

from django_cachecontract.http import purging
from django_cachecontract.operations import controls
from tests.harness import find_program, wait_until
from tests.http.standin import StandIn
from tests.monitoring.helpers import LABEL, OVERVIEW, PAGE, add_sample, make_gauge, read, state
from tests.monitoring.test_results import serve

pytestmark = pytest.mark.stacks("sqlite-redis")

POLICY = (
    "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; form-action 'self'"
)
OFFLINE = [
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
# The lowest contrast of any of our text with what is behind it, as WCAG defines it.
LOWEST_CONTRAST = """() => {
  const pen = document.createElement("canvas").getContext("2d", {willReadFrequently: true});
  const paint = colour => {
    pen.fillStyle = colour;
    pen.fillRect(0, 0, 1, 1);
    const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map(
      c => c <= 10 ? c / 3294.6 : ((c / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = e => e ? (behind(e.parentElement), paint(getComputedStyle(e).backgroundColor)) : 0;
  return [...document.querySelectorAll(".cc :not(svg *)")]
    .filter(e => [...e.childNodes].some(n => n.nodeType == 3 && n.data.trim()))
    .map(e => {
      const back = behind(e), fore = paint(getComputedStyle(e).color);
      return [Math.max(back / fore, fore / back), e.outerHTML];
    }).sort((a, b) => a[0] - b[0])[0];
}"""
# The admin's links fade from one colour to the next.
FINISH_FADING = "() => document.getAnimations().forEach(fade => fade.finish())"
OFF_SCREEN = """() => [...document.querySelectorAll(".cc :not(svg *)")]
  .filter(e => e.getBoundingClientRect().right > innerWidth).map(e => e.outerHTML)"""


@pytest.fixture
def site(stack):
    def application(environ, start_response):
        def start(status, headers):
            return start_response(status, [*headers, ("Content-Security-Policy", POLICY)])

        return django(environ, start)

    django = StaticFilesHandler(WSGIHandler())
    with ThreadedWSGIServer(("127.0.0.1", 0), QuietWSGIRequestHandler) as server:
        server.set_app(application)
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def browse(site, operator):
    """Calls a function with a page. Playwright runs an event loop, so it gets its own thread."""
    chromium = find_program("chromium")
    read(make_gauge(), 5)
    add_sample({"stale": 1, "stale:error": 1})
    session = {"name": "sessionid", "value": operator.cookies["sessionid"].value, "url": site}

    def run(visit):
        complaints, asked = [], []
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=chromium, args=OFFLINE)
            page = browser.new_page(base_url=site)
            page.context.add_cookies([session])
            page.on(
                "console", lambda m: "favicon" in m.location["url"] or complaints.append(m.text)
            )
            page.on("request", lambda request: asked.append(request.url))
            visit(page)
            browser.close()
        assert complaints == []
        assert {url.startswith(f"{site}/") for url in asked} == {True}

    with ThreadPoolExecutor() as pool:
        yield lambda visit: pool.submit(run, visit).result()


def test_it_is_readable_in_light_and_dark_and_on_a_phone(browse):
    def visit(page):
        for url in (OVERVIEW, PAGE, f"{OVERVIEW}control/erase/", f"{OVERVIEW}advisor/"):
            page.goto(url)
            backgrounds = set()
            for scheme, width in [("light", 1280), ("dark", 1280), ("light", 340)]:
                page.emulate_media(color_scheme=scheme)
                page.set_viewport_size({"width": width, "height": 800})
                page.evaluate(FINISH_FADING)
                backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
                contrast, element = page.evaluate(LOWEST_CONTRAST)
                assert contrast >= 4.5, (url, scheme, element)
                assert page.evaluate(OFF_SCREEN) == []
            assert len(backgrounds) == 2
        page.goto(OVERVIEW)
        assert page.locator(".cc-layer").first.bounding_box()["height"] > 50

    browse(visit)


def test_a_keyboard_can_sort_open_a_contract_and_start_a_canary(browse):
    def press(page, text):
        for _ in range(300):
            page.keyboard.press("Tab")
            if page.evaluate("(e => e.value || e.textContent)(document.activeElement)") == text:
                assert (
                    page.evaluate("getComputedStyle(document.activeElement).outlineWidth") != "0px"
                )
                with page.expect_navigation():
                    return page.keyboard.press("Enter")
        raise AssertionError(f"Tab never reached {text!r}.")

    def visit(page):
        page.goto(OVERVIEW)
        press(page, "Week")
        press(page, "Reads")
        assert re.search(r"period=week&o=-reads", page.url)
        press(page, LABEL)
        press(page, "Canary")
        press(page, "Continue")
        assert f"Serve {LABEL} for 10% of tenants?" in page.inner_text("main")
        press(page, "Yes, I\N{RIGHT SINGLE QUOTATION MARK}m sure")
        assert "Canary 10%" in page.inner_text("main")

    browse(visit)
    assert controls.switches() == {LABEL: ("on", 10)}


CUT_OFF = """() => [...document.querySelectorAll(".cc-table :is(td, th, .cc-pill)")]
  .filter(e => e.getBoundingClientRect().right >
    e.closest(".cc-table").getBoundingClientRect().right)
  .map(e => e.outerHTML)"""


def test_no_column_is_cut_off_and_a_thumb_can_sort(browse):
    controls.set_switch(None, "shadow", 50)

    def visit(page):
        page.goto(OVERVIEW)
        for width in (768, 900, 1025, 1100, 1250, 1280, 1400, 340):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate(CUT_OFF) == page.evaluate(OFF_SCREEN) == [], width
        assert all(a.bounding_box()["height"] >= 44 for a in page.locator("thead a").all())

    browse(visit)


def test_an_engineer_finds_a_contract_purges_a_tenant_and_reads_the_history(browse):
    def visit(page):
        page.goto(f"{OVERVIEW}?period=day&o=-reads")
        page.get_by_role("searchbox", name="Search by name").fill("GAUGE serial")
        page.get_by_role("button", name="Filter").click()
        page.wait_for_url(re.compile("q=GAUGE"))
        assert page.locator("#contracts tbody th").all_inner_texts() == [LABEL]
        page.locator("#contracts tbody a").click()
        page.get_by_role("link", name="Purge").click()
        page.get_by_label("Tenant id").fill("987654")
        page.get_by_role("button", name="Continue").click()
        page.get_by_text("There is no tenant shop.Shop 987654").wait_for()
        page.get_by_role("button", name="sure").click()
        assert "There is no tenant" in page.inner_text(".messagelist .warning")
        assert "period=day&o=-reads&q=GAUGE" in page.url
        page.get_by_role("link", name="The whole history").click()
        page.get_by_text(f"Purge {LABEL} for tenant 987654 by staff0").wait_for()

    browse(visit)


def test_quiet_workers_counts_and_the_cdn_under_a_real_beat(stack, browse, settings):
    cdn = stack.enter_context(StandIn())
    settings.CACHECONTRACT = {**settings.CACHECONTRACT, "EDGE": cdn.settings()}
    before, gauge = state().reads, make_gauge("second")
    stack.celery(beat=True)
    for worker in [stack.process() for _ in range(2)]:
        worker.call(serve, gauge.shop_id, gauge.serial)
    wait_until(lambda: state().reads == before + 6 and purging.status().last_success)

    def visit(page):
        page.goto(PAGE)
        text = " ".join(page.inner_text("main").split())
        assert f"of {before + 6} reads" in text
        assert re.search(r"CDN purges State Working Waiting \d+ Last success [\d.]+ m?s ago", text)

    browse(visit)
