"""The server's page in headless Chromium."""

import os
import shutil

import pytest
from backends import TIMEOUT_SECONDS, ChannelBackend, serve_in_thread
from PIL import ExifTags, Image
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

from toughen.inference.pipeline import PredictionPipeline

CHROMIUM, CHROMEDRIVER = shutil.which("chromium") or shutil.which("chromium-browser"), shutil.which("chromedriver")
CHROMIUM_FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--disable-dev-shm-usage"),
    *("--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)
CLASSES = ["<img src=x onerror=alert(1)>", "green", "blue" * 40]
DROP_SCRIPT = """
const dataTransfer = new DataTransfer();
dataTransfer.items.add(new File([new Uint8Array(arguments[0])], "dropped.png"));
document.getElementById("drop-zone").dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
"""

pytestmark = pytest.mark.skipif(not (CHROMIUM and CHROMEDRIVER), reason="needs chromium and chromedriver")


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = CHROMIUM
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in (*CHROMIUM_FLAGS, *(["--no-sandbox"] if is_root else [])):
        options.add_argument(flag)
    # With the driver's path, Selenium downloads and reports nothing.
    with webdriver.Chrome(options, webdriver.ChromeService(CHROMEDRIVER)) as driver:
        yield driver


def open_page(browser, port, width):
    metrics = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": width < 600}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    browser.get(f"http://127.0.0.1:{port}/")


def wait_for_texts(browser, selector):
    """Return the texts of the elements that match `selector`, once one has any."""
    script = "return [...document.querySelectorAll(arguments[0])].map((element) => element.textContent).filter(Boolean)"
    return WebDriverWait(browser, TIMEOUT_SECONDS, 0.05).until(lambda _: browser.execute_script(script, selector))


def choose_file(browser, path):
    browser.find_element(By.ID, "file-input").send_keys(str(path))


@pytest.mark.parametrize("width", [360, 1280])
def test_page_shows_labels_unknown_and_errors_as_text(browser, width, tmp_path):
    Image.new("RGB", (300, 200), (200, 60, 40)).save(tmp_path / "red.png")
    Image.new("RGB", (300, 200), "gray").save(tmp_path / "gray.png")
    (tmp_path / "text.png").write_text("text")
    with serve_in_thread(ChannelBackend(CLASSES)) as port:
        open_page(browser, port, width)
        choose_file(browser, tmp_path / "red.png")
        assert wait_for_texts(browser, "article h2") == CLASSES[:1]
        expected = [name + percent for name, percent in zip(CLASSES, ("66.7%", "20.0%", "13.3%"), strict=True)]
        assert wait_for_texts(browser, "article li") == expected
        assert len(browser.find_elements(By.TAG_NAME, "img")) == 1
        assert browser.execute_script("return document.documentElement.scrollWidth") <= width
        browser.execute_script(DROP_SCRIPT, list((tmp_path / "gray.png").read_bytes()))
        assert wait_for_texts(browser, "article.unknown h2") == ["Unknown"]
        choose_file(browser, tmp_path / "text.png")
        assert "not an image" in wait_for_texts(browser, "#error")[0]
        assert not browser.find_elements(By.TAG_NAME, "article")
        urls = browser.execute_script("return performance.getEntriesByType('resource').map((entry) => entry.name)")
        assert {url.split("/")[2] for url in urls} == {f"127.0.0.1:{port}"}


def test_boxes_cover_the_faces_of_a_rotated_photo(browser, portrait, tmp_path):
    upright_image, exif = Image.new("RGB", (1024, 512)), Image.Exif()
    for left in (0, 512):
        upright_image.paste(Image.open(portrait), (left, 0))
    exif[ExifTags.Base.Orientation] = 6
    upright_image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "pair.jpg", exif=exif)
    backend = ChannelBackend(crop="face")
    predictions = PredictionPipeline.from_backend(backend, every_face=True).predict(tmp_path / "pair.jpg")
    with serve_in_thread(backend) as port:
        open_page(browser, port, 360)
        choose_file(browser, tmp_path / "pair.jpg")
        assert wait_for_texts(browser, ".box") == ["1 red", "2 red"]
    image = browser.find_element(By.ID, "image").rect
    for element, prediction in zip(browser.find_elements(By.CLASS_NAME, "box"), predictions, strict=True):
        box = element.rect
        left, top = box["x"] - image["x"], box["y"] - image["y"]
        corners = [1024 / image["width"] * value for value in (left, top, left + box["width"], top + box["height"])]
        assert corners == pytest.approx(prediction.box, abs=4)


def test_camera_is_classified_live_and_stops_for_a_photo(browser):
    with serve_in_thread(ChannelBackend()) as port:
        open_page(browser, port, 1280)
        browser.find_element(By.ID, "camera-button").click()
        # Chromium's fake camera shows a green picture.
        assert wait_for_texts(browser, "article h2") == ["green"]
        browser.find_element(By.ID, "camera-button").click()
        assert wait_for_texts(browser, "main:has(#image:not([hidden])) article h2") == ["green"]
        assert browser.execute_script("return document.getElementById('video').srcObject") is None
