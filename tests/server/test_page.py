"""The chat page, in headless Chromium."""

from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.ui import WebDriverWait
from serving import Server

import moekit

MARKUP = "<img src=x onerror=\"document.title='run'\"><b>bold</b>"


def test_a_conversation_coloured_by_expert(browser, talker, tmp_path):
    folder = talker.copy(tmp_path)
    (folder / "generation_config.json").write_text('{"do_sample": false}')
    stream = moekit.load(folder, context=64).stream(
        [{"role": "user", "content": MARKUP}], return_experts=True
    )
    expected = [delta for delta in stream.updates() if delta.text]

    def find(selector):
        return browser.find_element("css selector", selector)

    def spans(expression):
        return browser.execute_script(
            f"return [...document.querySelectorAll('.content span')].map(s => {expression})"
        )

    with Server(folder, "--context", 64, key="key") as server:
        browser.get(server.url)
        wait = WebDriverWait(browser, 60, 0.05)
        wait.until(lambda _: find("#key").is_displayed())
        find("#key").send_keys("key", Keys.TAB)
        find("#text").send_keys(MARKUP, Keys.ENTER)
        wait.until(lambda _: "Cut short" in find("#log").text)
        assert (find(".user").text, browser.title) == (MARKUP, "moekit")
        assert spans("s.textContent") == [delta.text for delta in expected]
        assert set(spans("getComputedStyle(s).backgroundColor")) == {"rgba(0, 0, 0, 0)"}

        find("#colour").click()
        swatches = [
            swatch.value_of_css_property("background-color")
            for swatch in browser.find_elements("css selector", "#legend *")
        ]
        assert len(set(swatches)) == 8
        for layer in (1, 0):
            assert spans("getComputedStyle(s).backgroundColor") == [
                swatches[delta.experts[layer][0]] for delta in expected
            ]
            find("#layer").send_keys(Keys.LEFT)

        find("#text").send_keys("More", Keys.ENTER)
        wait.until(lambda _: "context holds 64" in find("#log").text)
        fetched = browser.execute_script(
            "return performance.getEntriesByType('resource').map(r => r.name)"
        )
        assert all(url.startswith(server.url) for url in fetched)
        assert [e for e in browser.get_log("browser") if e["source"] != "network"] == []
