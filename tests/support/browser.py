"""Headless Firefox, from the stack of ``make test-audit``."""

import os
import sys
from pathlib import Path


def start_firefox(downloads):
    from selenium import webdriver

    prefix, options = Path(sys.prefix), webdriver.FirefoxOptions()
    options.binary_location = str(prefix / "bin/FirefoxApp/firefox")
    options.add_argument("-headless")
    options.set_preference("network.dns.disabled", True)  # so that it calls no service
    options.set_preference("browser.download.folderList", 2)
    options.set_preference("browser.download.dir", str(downloads))
    options.set_preference("browser.download.alwaysOpenPanel", False)
    # conda-forge's build looks for GTK only in the system, which may have none.
    environment = {**os.environ, "LD_LIBRARY_PATH": str(prefix / "lib")}
    service = webdriver.FirefoxService(str(prefix / "bin/geckodriver"), env=environment)
    browser = webdriver.Firefox(options, service)
    browser.set_window_size(1280, 900)
    return browser


class Tab:
    """What a person does with a page. A key's handler has run when ``press`` returns."""

    def __init__(self, browser, downloads):
        self.browser, self._downloads = browser, downloads

    def open(self, page):
        self.browser.get(page.as_uri())

    def find(self, selector):
        return self.browser.find_element("css selector", selector)

    def text(self, selector):
        return self.find(selector).text

    def press(self, keys):
        from selenium.webdriver import ActionChains

        ActionChains(self.browser).send_keys(keys).perform()

    def choose(self, selector, beginning):
        self.browser.execute_script("arguments[0].focus()", self.find(selector))
        options = self.find(selector).find_elements("css selector", "option")
        next(option for option in options if option.text.startswith(beginning)).click()

    def wait(self, condition):
        from selenium.webdriver.support.ui import WebDriverWait

        return WebDriverWait(self.browser, 300, 0.05).until(lambda _: condition())

    def save(self):
        """Return the file that the page's command names, once it is whole."""
        for old in self._downloads.iterdir():
            old.unlink()
        self.press("s")
        file = self._downloads / self.text("#command").split()[-1]
        self.wait(lambda: file.exists() and file.read_text().endswith("]}\n"))
        return file
