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
