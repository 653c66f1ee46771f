"""The playground in a notebook. Only this file needs anywidget."""

from threading import Thread
from typing import Any

import anywidget
import traitlets

from simulator.playground import assets
from simulator.playground.answers import Lessons, Message, catalogue, respond
from simulator.views.html.render import render


class Playground(anywidget.AnyWidget):
    """The kernel keeps the controls' state, so a page that is reloaded asks for the same run."""

    _esm = render("notebook_keys.js") + assets.script("widget.js")
    _css = assets.style()
    _catalogue = traitlets.Dict().tag(sync=True)
    _state = traitlets.Unicode().tag(sync=True)  # as in the address of the served page

    def __init__(self, lessons: Lessons, first: str) -> None:
        super().__init__(_catalogue=catalogue(lessons, first))
        self._lessons = lessons
        self._wanted: dict[str, Any] = {}  # the number of each view's latest request
        self.on_msg(self._receive)

    def _receive(self, _: Any, content: Message, buffers: Any) -> None:
        view, number = content["view"], content["number"]
        self._wanted[view] = number
        if "request" not in content:  # the view has only withdrawn its last one
            return

        def send(message: Message) -> None:
            self.send({"view": view, "number": number, "message": message})

        # On a thread, so that the kernel is free to hear of a newer request.
        arguments = self._lessons, content["request"], send, lambda: self._wanted[view] == number
        Thread(target=respond, args=arguments, daemon=True).start()

    def __repr__(self) -> str:
        return "The clustersim playground. Run this cell in JupyterLab to use it."
