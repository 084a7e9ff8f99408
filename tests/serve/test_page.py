"""The page at /, in headless Chromium."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from served import assert_shows, plain_image

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
]


@pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="needs chromium on PATH")
def test_a_visitor_draws_an_image_and_another_origin_cannot(server):
    assert CHROMIUM
    prompt = '"><b id="injected">a fox</b>'
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET).new_page()
        faults = []
        page.on("pageerror", faults.append)
        page.goto(server.url)
        page.locator("#model").select_option("b")
        for name, text in {"prompt": prompt, "steps": "2", "seed": "5", "size": prompt}.items():
            page.locator(f"#{name}").fill(text)
        page.get_by_role("button").click()
        expect(page.get_by_role("alert")).to_contain_text(prompt)

        page.locator("#size").fill("")
        page.get_by_role("button").click()
        expect(page.locator("#timings")).to_contain_text("b, 64x64, seed 5: queued")
        image = page.get_by_alt_text(prompt)
        expect(image).to_have_js_property("naturalWidth", 64)
        wanted = plain_image(weights=1, seed=5, prompt=prompt)
        assert_shows({"url": image.get_attribute("src")}, wanted)
        expect(page.get_by_role("alert")).to_be_empty()
        assert page.locator("#injected").count() == 0 and faults == []

        # The same server under another name is another origin.
        page.goto(f"http://localhost:{server.port}/health")
        post = "url => fetch(url, {method: 'POST', mode: 'no-cors', body: '{\"prompt\": \"x\"}'})"
        with page.expect_response("**/generations") as response:
            page.evaluate(post, f"{server.url}/v1/images/generations")
        assert response.value.status == 403

        def demand_a_key(route):
            has_key = route.request.headers.get("authorization") == "Bearer sesame"
            route.continue_() if has_key else route.fulfill(status=401, json={})

        page.route("**/v1/**", demand_a_key)
        page.goto(server.url)
        page.get_by_label("API key").fill("sesame")
        page.keyboard.press("Tab")
        expect(page.locator("#model option")).to_have_count(3)
