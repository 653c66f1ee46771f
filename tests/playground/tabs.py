"""A browser's tab that shows the playground, with the same few commands in Chromium and Firefox.

Playwright cannot drive Debian's Firefox, so Mozilla's own driver does that.
"""

import json

from marionette_driver.keys import Keys

_KEYS = {"Tab": Keys.TAB, "Enter": Keys.RETURN, "Home": Keys.HOME, "Space": Keys.SPACE}
_KEYS |= {"ArrowLeft": Keys.ARROW_LEFT, "ArrowRight": Keys.ARROW_RIGHT}
_WATCH = """(
    window.errors = [],
    addEventListener("error", (event) => errors.push(event.message)),
    addEventListener("unhandledrejection", (event) => errors.push(String(event.reason)))
)"""
_UNTIL = """new Promise((resolve, reject) => {
    const began = Date.now();
    const look = () => %s ? resolve(true)
        : Date.now() - began > 25000 ? reject(new Error("it never came")) : setTimeout(look, 20);
    look();
})"""


class Tab:
    """A subclass gives `goto`, `js`, `resize` and `_press`."""

    def open(self, url, size=(1280, 800)):
        self.goto("about:blank")
        self.resize(*size)
        self.goto(url)
        self.js(_WATCH)
        self.settle()

    def until(self, condition):
        self.js(_UNTIL % f"({condition})")

    def settle(self):
        self.until("document.querySelector('.playground[aria-busy=false]')")

    def each(self, selector, expression):
        """Evaluate an expression for each element `e` that matches."""
        found = f"document.querySelectorAll({json.dumps(selector)})"
        return self.js(f"[...{found}].map((e) => {expression})")

    def text(self, selector):
        return " ".join(self.each(selector, "e.textContent"))

    def click(self, button):
        pressed = self.each("button", f"e.textContent === {button!r} && (e.click(), !e.disabled)")
        assert any(pressed), button

    def press(self, *keys):
        for key in keys:
            self._press(key)
        self.settle()

    def slide(self, name, place):
        moved = f"(e.value = {place}, e.dispatchEvent(new Event('input')))"
        assert self.each(f"[name='{name}']", moved)

    def choose(self, name, value, lesson=None, waits=True):
        """Move a lesson's control, or without a lesson, press a radio button."""
        control = lesson and next(each for each in lesson.controls if each.name == name)
        if control and control.is_slider:
            self.slide(name, list(control.options).index(value))
        else:
            click = f"e.value === {json.dumps(value)} && (e.click(), true)"
            assert any(self.each(f"[name='{name}']", click))
        if waits:
            self.settle()

    def figures(self):
        return self.each(".pg-step b, .pg-peak b", "e.textContent")

    def picture(self):
        return self.each(".tl-rows", "e.toDataURL()")

    def saved(self, button):
        """Press a button that saves a file, and return the file's name and bytes."""
        self.js("""(window.link = null, HTMLAnchorElement.prototype.click = function () {
            window.link = this;
        }, URL.createObjectURL = (blob) => (window.blob = blob, "blob:"), 0)""")
        self.click(button)
        self.until("window.link")
        name, data = self.js("blob.bytes().then((data) => [link.download, [...data]])")
        return name, bytes(data)

    def out_of_view(self):
        """Name what a class must see, and the window does not hold."""
        parts = ".pg-controls, .pg-card, .pg-check, .tl-rows"
        is_cut = "box.top < 0 || box.bottom > innerHeight + 1 || box.right > innerWidth"
        named = f"((box) => ({is_cut}) && `${{e.className}} ends at ${{box.bottom}}`)"
        return [*filter(None, self.each(parts, f"{named}(e.getBoundingClientRect())"))]


class ChromiumTab(Tab):
    def __init__(self, page):
        self.page, self.fetched, self.logged = page, [], []
        self.goto, self.js, self._press = page.goto, page.evaluate, page.keyboard.press
        page.on("request", lambda request: self.fetched.append(request.url))
        page.on("pageerror", lambda error: self.logged.append(error))
        page.on("console", lambda message: self.logged.append(message.text))

    def resize(self, width, height):
        self.page.set_viewport_size({"width": width, "height": height})


class FirefoxTab(Tab):
    def __init__(self, driver):
        self.driver, self.goto = driver, driver.navigate

    def js(self, expression):
        return self.driver.execute_script(f"return {expression}", sandbox=None)

    def resize(self, width, height):
        """Firefox sizes its window, whose frame is added here. It is never below 450 px wide."""
        wider, taller = self.js("[outerWidth - innerWidth, outerHeight - innerHeight]")
        self.driver.set_window_rect(width=width + wider, height=height + taller)
        self.until(f"innerHeight === {height} && (innerWidth === {width} || {width} < 500)")

    def _press(self, key):
        self.driver.actions.sequence("key", "keyboard").send_keys(_KEYS[key]).perform()
